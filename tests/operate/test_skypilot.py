"""deploy/skypilot: the file in SkyPilot's parser, and its script on one machine after another."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from elastic_gpt.report.timeline import TimelineReader
from elastic_gpt.run.folder import Run
from elastic_gpt.storage import Folder
from tests.jobs import PATIENCE_S, status
from tests.operate.commands import DEPLOY, ELASTIC_GPT, Commands, need
from tests.storage.conftest import bucket, server  # noqa: F401
from tests.training_fixtures import InProcess, flags, small

FILE = DEPLOY / "skypilot" / "train.yaml"
JOB = yaml.safe_load(FILE.read_text())
RECOVERY = JOB["resources"]["job_recovery"]


@pytest.mark.parametrize("part", ["setup", "run"])
def test_shellcheck(part, tmp_path, commands):
    (tmp_path / part).write_text(JOB[part])
    commands.run(need("shellcheck"), "--shell=bash", part)


@pytest.mark.parametrize("run", ["runs/one", "/mnt/run", "file:///mnt/run"])
def test_a_run_that_would_be_lost_with_its_machine_is_refused(run, commands):
    commands.env |= {"DATA": "data", "RUN": run, "FLAGS": ""}
    assert "must be in a bucket" in commands.run("bash", "-c", JOB["run"], code=2)


@pytest.mark.slow
def test_skypilot_reads_the_file(tmp_path, commands):
    python = Path(need("sky")).resolve().with_name("python")
    commands.env |= {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    parse = [python, "-P", Path(__file__).with_name("in_skypilot.py")]
    envs = {"DATA": "s3://bucket/data", "RUN": "s3://bucket/run", "FLAGS": "--config base"}
    given = [*map("=".join, envs.items()), *(f"{name}=dummy" for name in JOB["secrets"])]

    found = json.loads(commands.run(*parse, FILE, *given).splitlines()[-1])
    assert (found["nodes"], found["spot"], found["run"]) == (1, True, JOB["run"])
    assert (found["envs"], found["secrets"]) == (envs, sorted(JOB["secrets"]))
    assert {key: found["recovery"][key] for key in RECOVERY} == RECOVERY
    assert set(RECOVERY) <= set(found["recovery_keys"])

    assert "'DATA' is None" in commands.run(*parse, FILE, *given[1:], code=1)
    (tmp_path / "wrong.yaml").write_text(FILE.read_text().replace("use_spot", "use_spots"))
    assert "use_spots" in commands.run(*parse, "wrong.yaml", *given, code=1)


class Machine(Commands):
    """A new host name, and a home folder with nothing in it but what `setup` would install."""

    def __init__(self, home, variables):
        (home / "venv" / "bin").mkdir(parents=True)
        (home / "venv/bin/elastic-gpt").symlink_to(Path(sys.executable).with_name("elastic-gpt"))
        super().__init__(home)
        self.env |= {"HOME": str(home), "ELASTIC_GPT_CACHE": str(home / "cache"), **variables}
        script = f"hostname {home.name}\n{JOB['run']}"
        self.job = self.start("unshare", "--uts", "bash", "-c", script)

    def wait_for_snapshot(self, run, after):
        def is_there():
            assert self.job.poll() is None, self.job.output()
            return any(snapshot.name.step > after for snapshot in run.snapshots.committed())

        self.wait_for(is_there, f"a snapshot after step {after}")


@pytest.mark.slow
def test_the_run_goes_on_from_one_machine_to_the_next(bucket, story_data, tmp_path, commands):  # noqa: F811
    if subprocess.run([need("unshare", "hostname"), "--uts", "true"]).returncode:
        pytest.skip("a process may not have a host name of its own here")
    for file in Path(story_data).iterdir():
        Folder(f"{bucket}/data").upload(file, file.name)
    options = small(exact=True, steps=100_000, snapshot_every="2s")
    out, run = f"{bucket}/run", Run(f"{bucket}/run")
    variables = {"DATA": f"{bucket}/data", "RUN": out, "FLAGS": " ".join(flags(options))}

    with closing(Machine(tmp_path / "killed", variables)) as first:
        first.wait_for_snapshot(run, after=0)
        with closing(Machine(tmp_path / "rival", variables)) as rival:
            assert rival.job.wait(PATIENCE_S) == 2, rival.job.output()
            assert "being trained by another job" in rival.job.output()

    with closing(Machine(tmp_path / "shut-down", variables)) as second:
        second.wait_for_steps(out, world=1, after=1)
        for process in second.alive():  # as systemd does
            process.send_signal(signal.SIGTERM)
        assert second.job.wait(PATIENCE_S) in RECOVERY["recover_on_exit_codes"], second.job.output()

    with closing(Machine(tmp_path / "stopped", variables)) as third:
        third.wait_for_steps(out, world=1, after=2)
        commands.run(*ELASTIC_GPT, "stop", out)
        assert third.job.wait(PATIENCE_S) == 0, third.job.output()

    _, after_the_shutdown = TimelineReader(run).read().restarts()
    assert after_the_shutdown.steps_lost == 0
    final, undisturbed = status(out), InProcess(story_data, options)
    undisturbed.train_to(final.step)
    assert (final.state, final.weights_sha256) == ("stopped", undisturbed.weights_sha256())

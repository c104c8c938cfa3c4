"""The drill and the demo, as a user runs them."""

import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest

from elastic_gpt.cli import main
from elastic_gpt.rendezvous.network import free_port
from elastic_gpt.testbed.drill import Drill
from elastic_gpt.testbed.faults import Recovery, longest_pause, useful_seconds
from elastic_gpt.testbed.hosts import namespaces_allowed
from elastic_gpt.testbed.job import Step, count_redone
from tests.jobs import status, train
from tests.training_fixtures import small, write_stories

pytestmark = pytest.mark.usefixtures("etcd_installed")


class Command:
    """Marks its descendants through their environment, so that strays can be found."""

    def __init__(self, tmp_path, *words, python=("-m", "elastic_gpt"), **env):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [sys.executable, *python, *words],
            env={**os.environ, "MARK": self._mark, "TMPDIR": str(tmp_path), **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, code=0):
        output = self.process.communicate()[0]
        assert self.process.returncode == code, output
        assert self.strays() == []
        return output

    def strays(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("MARK") == self._mark)
        return found


def test_a_drill_reports_each_fault_and_the_verdict(tmp_path):
    output = Command(tmp_path, "drill", "restart-etcd", "damage", "kill").finish()
    rows = re.findall(r"^ +\d (\S+) +(\d) +\d+ +[\d.]+ s +(\d+)$", output, re.MULTILINE)
    assert [row[:2] for row in rows] == [("restart-etcd", "2"), ("damage", "2"), ("kill", "1")]
    assert int(rows[0][2]) == 0 and int(rows[1][2]) > 0
    assert re.search(r"goodput \d+%", output) and output.endswith("the weights match\n")


@pytest.mark.slow
def test_one_side_of_a_partition_goes_on_and_all_that_live_meet_again(tmp_path, network):
    output = Command(tmp_path, "drill", "partition", "partition-kill", "--nodes=3").finish()
    rows = re.findall(r"^ +\d (\S+) +(\d) +\d+ +[\d.]+ s +\d+", output, re.MULTILINE)
    events, nodes = zip(*rows, strict=True)
    assert events == ("partition", "heal", "partition-kill", "kill", "heal")
    assert (nodes[1], nodes[4]) == ("3", "2") and "3" not in (nodes[0], nodes[2], nodes[3])
    assert output.endswith("the weights match\n")


def test_a_drill_says_what_it_leaves_out_without_namespaces(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("elastic_gpt.cli.drill.namespaces_allowed", lambda: False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(Drill, "run", lambda drill: not drill.use_hosts)
    assert main(["drill", "--random=5"]) == 0
    assert "makes no partition" in capsys.readouterr().err
    assert main(["drill", "partition"]) == 2


@pytest.mark.parametrize(
    ("printed", "redone"),
    [
        ([9, 10, 11], 0),
        ([9, 11, 12], 0),  # leader died between a commit and its line
        ([9, 9, 10], 1),
        ([30, 7, 8, 9], 24),
        ([30, 31, 12, 32], 0),  # a thawed leader
    ],
)
def test_steps_redone(printed, redone):
    assert count_redone([Step(0, number, 1) for number in printed]) == redone


def test_steps_that_were_lost_are_not_useful_even_before_they_are_redone():
    steps = [Step(time, n, 1) for time, n in [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (14, 3)]]
    fall_back = Recovery("damage", 1, 4, steps[-2], steps[-1], step_s=1, steps_redone=3)
    assert useful_seconds(steps, [fall_back]) == 2


@pytest.mark.parametrize(
    ("times", "worlds", "earlier_step_s", "pause_s"),
    [
        ([0, 8, 16, 21, 25, 29, 33], [1, 1, 1, 2, 2, 2, 2], 8, 1),
        ([0, 8, 19, 24, 28, 32, 36], [1, 1, 1, 2, 2, 2, 2], 8, 3),
        ([0, 4, 8, 18, 26, 34, 42], [2, 2, 2, 1, 1, 1, 1], 4, 2),
    ],
    ids=["a join", "a stall before a join", "a loss"],
)
def test_a_pause_is_the_time_beyond_a_usual_step_of_the_same_group(
    times, worlds, earlier_step_s, pause_s
):
    steps = [Step(*each) for each in zip(times, range(7), worlds, strict=True)]
    before, after, step_s = longest_pause(steps, earlier_step_s)
    assert after.time - before.time - step_s == pause_s


def test_a_drill_fails_when_the_weights_differ(story_data, tmp_path, monkeypatch, capsys):
    train(story_data, tmp_path / "other", small(steps=1))
    monkeypatch.setattr(Drill, "disturb", lambda *_: status(tmp_path / "other"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["drill", "kill"]) == 1
    assert "THE WEIGHTS DIFFER" in capsys.readouterr().out


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    drill = Command(tmp_path, "drill", "freeze")
    assert any("steps redone" in line for line in drill.process.stdout)
    assert len(drill.strays()) >= 6  # itself, etcd, two agents and two workers
    drill.process.send_signal(signal.SIGINT)
    drill.finish(code=130)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["melt"], "there is no fault 'melt'"),
        (["kill-twice"], "needs --nodes 3"),
        (["partition-kill"], "needs --nodes 3"),
        (["partition", "--backend", "etcd"], "does not survive"),
        (["--out", "."], "must be new or empty"),
        (["--", "--minutes", "1"], "give one budget"),
        (["restart-etcd", "--backend", "etcd"], "does not survive"),
    ],
)
def test_mistakes_are_caught_before_anything_starts(words, message, capsys):
    assert main(["drill", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_hundred_random_faults(tmp_path, seed):
    output = Command(tmp_path, "drill", "--random=100", "--nodes=3", f"--seed={seed}").finish()
    redone = re.findall(r"^ *\d+ (\S+) .* s +(\d+)\b", output, re.MULTILINE)
    assert {"kill-twice", *["partition"] * namespaces_allowed()} <= {*dict(redone)}
    for fault, steps in redone:  # a partition may fall between two ranks' commits of one step
        assert fault == "damage" or int(steps) <= fault.startswith("partition"), output


def assert_lost_and_regained_a_node(output):
    assert re.search(
        r"a node was lost. Training paused for [\d.]+ s(.|\n)*a node joined", output
    ), output
    assert "paused for 0.00 s" not in output and "A sample" in output


@pytest.mark.slow
def test_the_demo_on_a_file(tmp_path):
    text = write_stories(tmp_path / "my text.txt", count=4000)
    assert_lost_and_regained_a_node(Command(tmp_path, "demo", "--text", text).finish())


@pytest.mark.slow
def test_the_demo_without_a_network_or_etcd(tmp_path):
    hide_etcd = (
        "import sys, elastic_gpt.testbed.demo as demo, elastic_gpt.cli as cli;"
        "demo.find_etcd = lambda: None; sys.exit(cli.main())"
    )
    offline = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "ELASTIC_GPT_CACHE": str(tmp_path)}
    output = Command(tmp_path, "demo", python=("-c", hide_etcd), **offline).finish()
    assert "reference text of Python" in output and "c10d store" in output
    assert_lost_and_regained_a_node(output)


LATE_RETURN = """
import sys, elastic_gpt.cli as cli, elastic_gpt.testbed.demo as demo

class Job(demo.LocalJob):
    def wait_for_steps(self, world, count=3):
        super().wait_for_steps(world, count)
        survivor = self.nodes[0]
        if world == 2 and count > 1:
            print("threads:", survivor.workers()[0].environ()["OMP_NUM_THREADS"])
        if world == 1:
            survivor.wait(300)  # so the killed node starts again only after the run

demo.LocalJob = Job
sys.exit(cli.main())
"""


@pytest.mark.slow
def test_the_demo_keeps_the_users_threads_and_says_when_the_node_came_too_late(tmp_path):
    text = write_stories(tmp_path / "text.txt", count=4000)
    words = ("demo", "--text", text, "--minutes=1")
    threads = {"OMP_NUM_THREADS": "1,1"}  # one thread, but not as the demo would write it
    output = Command(tmp_path, *words, python=("-c", LATE_RETURN), **threads).finish()
    assert "threads: 1,1\n" in output
    assert "The time was up before the node had started again" in output
    assert "a node was lost" in output and "a node joined" not in output

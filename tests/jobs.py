"""Real training jobs for tests: one-off commands, and elastic jobs of several nodes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from elastic_gpt.report.status import read_status
from elastic_gpt.run.events import history, read_events
from elastic_gpt.run.folder import Run
from elastic_gpt.run.snapshots import Snapshots
from elastic_gpt.storage import Folder
from elastic_gpt.testbed.job import LocalJob, elastic_flags
from tests.training_fixtures import InProcess, flags, small

HOOKED = str(Path(__file__).with_name("hooked_train.py"))
PATIENCE_S = 240


def command(data, out, options, workers=None, launcher=("--standalone",)):
    torchrun = ["-m", "torch.distributed.run", *launcher, f"--nproc-per-node={workers}"]
    start = [sys.executable, *(torchrun if workers else []), HOOKED]
    return [*start, *data_flags(data), f"--out={out}", *flags(options)]


def train(data, out, options, workers=None, *, faults=(), env=None, code=0, **keywords):
    """Train to the end, in one process or under torchrun, and return all the output."""
    done = subprocess.run(
        command(data, out, options, workers, **keywords),
        env={**os.environ, "OMP_NUM_THREADS": "1", "FAULTS": json.dumps(faults), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def logged(output, key="loss"):
    """{step: value} from the lines of logged steps."""
    rows = re.findall(rf"^step=(\d+) .*?\b{key}=(\S+)", output, re.MULTILINE)
    return {int(step): float(value) for step, value in rows}


def leave_at(step):
    """Ends a job with step - 1 saved, and its budget as it was."""
    return {"faults": [{"do": "raise", "at": "step", "step": step, "rank": 0}], "code": 1}


def curve(run, tag):
    accumulator = EventAccumulator(f"{run}/tensorboard").Reload()
    return [(point.step, point.value) for point in accumulator.Scalars(tag)]


def files(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def data_flags(data):
    if isinstance(data, dict):
        return [f"--mix={place}={weight}" for place, weight in data.items()]
    return [f"--data={data}"]


def pids(node):
    return [worker.pid for worker in node.workers()]


def status(out):
    return read_status(Run.open(str(out)))


class Job(LocalJob):
    """An --exact job on an elastic backend, with a budget that outlasts any test."""

    def __init__(
        self, folder, data, backend, endpoint, *, restarts=0, nodes="1:2", out=None, **changes
    ):
        self.data, self.out = data, str(out or folder / "run")
        self.run = Run(self.out)
        defaults = {"exact": True, "steps": 100_000, "peer_timeout": 5, "eval_every": 20}
        if not changes.get("exact", True):  # dropout masks follow the split
            defaults["model__dropout"] = 0.0
        self.options = small(**defaults | changes)
        launch = [*elastic_flags(backend, endpoint, nodes), f"--max-restarts={restarts}"]
        launch.append("--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
        if backend != "etcd3":
            launch.append("--rdzv-conf=last_call_timeout=3")
        super().__init__(folder, launch, [HOOKED, *data_flags(data)], PATIENCE_S)

    def add(self, host=None, *, faults=(), workers=1, out=None, env=None, launch=(), **changes):
        name = f"node{len(self.nodes)}"
        own = {
            "PACE": "0.1",
            "PACE_FILE": str(self.folder / f"{name}.pace"),
            "FAULTS": json.dumps(faults),
            "OMP_NUM_THREADS": "1",
            "ELASTIC_GPT_CACHE": str(self.disk(host, name) / "cache"),
        }
        return self.add_node(
            host,
            launch=[f"--nproc-per-node={workers}", *launch],
            arguments=[f"--out={out or self.out}", *flags(self.options | changes)],
            env=own | (env or {}),
        )

    def pace(self, seconds, *nodes):
        """From now on, each step of these nodes takes that much longer than it must."""
        for node in nodes:
            (self.folder / f"{node.name}.pace").write_text(str(seconds))

    def printed(self, *nodes):
        """The numbers of the steps that these nodes have logged, in order."""
        self.catch_up()
        return [step.step for step in self.steps if step.node in {node.name for node in nodes}]

    def reached(self, *nodes):
        return max(self.printed(*nodes), default=0)

    def newest(self):
        """The name of the run's newest snapshot, if it has one."""
        if not self.run.folder.local_path:
            time.sleep(0.2)  # tests poll this, and the server shares their cores
        return next((snapshot.name for snapshot in self.run.snapshots.committed()), None)

    def saved(self):
        return newest.step if (newest := self.newest()) else 0

    def rescued(self, node):
        """The furthest step of which the node's own disk has a snapshot, or 0."""
        folders = os.walk(self.disk(node.host, node.name))  # which bears with deletions
        places = {Path(path).parent for path, _, names in folders if "manifest.json" in names}
        copies = (copy for place in places for copy in Snapshots(Folder(place)).committed())
        return max((copy.name.step for copy in copies), default=0)

    def start(self, count, network=None, **keywords):
        """So many nodes, in one group. Returns them with the leader first."""
        for _ in range(count):
            self.add(network and network.add_host(), **keywords)
        self.wait_for_steps(count * keywords.get("workers", 1))
        return self.by_rank()

    def by_rank(self):
        """The nodes of the latest generation, once the run folder has caught up with the log."""

        def members():
            self.catch_up()
            names = status(self.out).members
            return len(names) == self.steps[-1].world and names

        names = dict.fromkeys(self.wait_for(members, "the group's generation"))
        return [next(n for n in self.nodes if name.startswith(f"{n.name}-")) for name in names]

    def fault(self, do, at, **more):
        """A fault that strikes once, after `trigger`."""
        when = self.folder / f"{do} at {at}"
        return {"do": do, "at": at, "when": str(when), "once": f"{when}, done", **more}

    def arm(self, *faults):
        for fault in faults:
            Path(fault["when"]).touch()

    def trigger(self, *faults):
        self.arm(*faults)
        for fault in faults:
            self.wait_for(Path(fault["once"]).exists, f"the fault at {fault['at']}")

    def release(self, fault):
        """End a `hold`."""
        Path(fault["when"]).unlink()

    def end_undisturbed(self, world, redone=0):
        self.wait_for_steps(world)
        self.stop()
        self.assert_undisturbed(redone)

    def causes(self):
        ends = (generation.end() for generation in self.run.generations.newest_first())
        return "\n".join(end["cause"] for end in ends if end)

    def stop(self):
        from elastic_gpt.cli import main

        running = self.live_nodes()
        assert main(["stop", self.out]) == 0
        assert [node.wait(PATIENCE_S) for node in running] == [0] * len(running), self.output()
        assert status(self.out).state == "stopped"

    def assert_undisturbed(self, redone=0):
        """The weights of one worker that met no fault, and a log with every step in it once."""
        final = status(self.out)
        reference = InProcess(self.data, self.options)
        last = reference.train_to(final.step)[-1]
        assert final.snapshot_step == final.step, self.output()
        if self.options["exact"]:
            assert final.weights_sha256 == reference.weights_sha256(), self.output()
        else:
            assert final.loss == pytest.approx(last.loss, abs=1e-3), self.output()
        if redone is not None:
            assert self.steps_redone() <= redone, self.output()
            steps = [e["step"] for e in history(self.run.folder) if e["kind"] == "step"]
            assert steps == list(range(1, final.step + 1)), self.output()

    def events(self, kind):
        return [event for event in read_events(self.run.folder) if event["kind"] == kind]

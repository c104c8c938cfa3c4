"""Real training jobs for tests: one-off commands, and elastic jobs of several nodes."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from elastic_gpt.cluster.nodes import Node
from elastic_gpt.cluster.waiting import WaitTimeout, wait_for
from elastic_gpt.run.events import history, read_events
from elastic_gpt.run.folder import Run
from elastic_gpt.run.status import read_status
from tests.training_fixtures import InProcess, flags, small

HOOKED = str(Path(__file__).with_name("hooked_train.py"))
PATIENCE_S = 240


def command(data, out, options, workers=None, launcher=("--standalone",)):
    torchrun = ["-m", "torch.distributed.run", *launcher, f"--nproc-per-node={workers}"]
    start = [sys.executable, *(torchrun if workers else []), HOOKED]
    return [*start, f"--data={data}", f"--out={out}", *flags(options)]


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


def status(out):
    return read_status(Run.open(str(out)))


class Job(ExitStack):
    """An --exact job on an elastic backend, with a budget that outlasts any test."""

    def __init__(self, folder, data, backend, endpoint, *, restarts=0, nodes="1:2", **changes):
        super().__init__()
        self.folder, self.data, self.nodes = folder, data, []
        self.out = str(folder / "run")
        self.run = Run(self.out)
        defaults = {"exact": True, "steps": 100_000, "peer_timeout": 5, "eval_every": 20}
        self.options = small(**defaults | changes)
        self._launch = [
            f"--rdzv-backend={backend}",
            f"--rdzv-endpoint={endpoint}",
            "--rdzv-id=job",
            f"--nnodes={nodes}",
            f"--max-restarts={restarts}",
            "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
        ]
        if backend != "etcd3":
            self._launch.append("--rdzv-conf=last_call_timeout=2")

    def add(self, host=None, *, faults=(), workers=1, out=None, **changes):
        address = host.address if host else "127.0.0.1"
        arguments = [
            *self._launch,
            f"--local-addr={address}",
            f"--nproc-per-node={workers}",
            HOOKED,
        ]
        arguments += [f"--data={self.data}", f"--out={out or self.out}"]
        arguments += flags(self.options | changes)
        env = {"PACE": "0.1", "FAULTS": json.dumps(faults), "OMP_NUM_THREADS": "1"}
        node = Node(f"node{len(self.nodes)}", arguments, self.folder, host, env)
        self.nodes.append(self.enter_context(node))
        return node

    def wait_for(self, condition, what):
        try:
            return wait_for(condition, what, PATIENCE_S)
        except WaitTimeout as error:
            raise AssertionError(f"{error}\n{self.output()}") from None

    def wait_for_steps(self, world):
        """Until the latest generation has this many workers and has made some more steps."""
        before = max(self.steps_printed(), default=0)

        def has_advanced():
            assert any(node.returncode is None for node in self.nodes), self.output()
            generation = self.run.generations[self.run.generations.latest_number()]
            beat = generation.heartbeat()
            members = generation.start().get("members", [])
            moving = beat.get("steps_taken", 0) >= 2 and beat["step"] > before + 2
            return len(members) == world and moving and not generation.end()

        self.wait_for(has_advanced, f"steps on {world} workers")

    def node_of_rank(self, rank):
        (node,) = [
            node
            for node in self.nodes
            if any(worker.environ()["RANK"] == str(rank) for worker in node.workers())
        ]
        return node

    def output(self):
        return "\n".join(f"--- {node.name}\n{node.output()}" for node in self.nodes)

    def steps_printed(self):
        return sorted(map(int, re.findall(r"^step=(\d+) ", self.output(), re.MULTILINE)))

    def steps_redone(self):
        printed = self.steps_printed()
        return len(printed) - len(set(printed))

    def causes(self):
        ends = (generation.end() for generation in self.run.generations.newest_first())
        return "\n".join(end["cause"] for end in ends if end)

    def stop(self):
        from elastic_gpt.cli import main

        running = [node for node in self.nodes if node.returncode is None]
        assert main(["stop", self.out]) == 0
        assert [node.wait(PATIENCE_S) for node in running] == [0] * len(running), self.output()
        assert status(self.out).state == "stopped"

    def assert_undisturbed(self, redone=0):
        """The weights of one worker that met no fault, and a log with every step in it once."""
        final = status(self.out)
        reference = InProcess(self.data, self.options)
        reference.train_to(final.step)
        assert final.snapshot_step == final.step, self.output()
        assert final.weights_sha256 == reference.weights_sha256(), self.output()
        if redone is not None:
            assert self.steps_redone() <= redone, self.output()
            steps = [e["step"] for e in history(self.run.folder) if e["kind"] == "step"]
            assert steps == list(range(1, final.step + 1)), self.output()

    def events(self, kind):
        return [event for event in read_events(self.run.folder) if event["kind"] == kind]

"""The checks that a worker makes alone, before it disturbs any peer. They change nothing."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_gpt.distributed.handshake import PROTOCOL
from elastic_gpt.distributed.messages import Status
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.rules import View
from elastic_gpt.distributed.worker_env import VETTED_FILE_VARIABLE, WorkerEnv
from elastic_gpt.engine.device import Device
from elastic_gpt.engine.workload import Workload
from elastic_gpt.errors import StorageError, UserError
from elastic_gpt.options import Options, flag
from elastic_gpt.run.folder import Description, Run
from elastic_gpt.run.lineage import Lineage
from elastic_gpt.telemetry.wandb import require_wandb

# Network file systems take a moment to show another machine's file.
VISIBLE_WITHIN_S = 5.0
_NODE_SIZE = "the number of workers"

# Given the run, the device, and whether this is the worker that speaks for its node.
OpenWorkload = Callable[[Run, Device, bool], Workload]


@dataclass(frozen=True)
class Task:
    """What this worker has been asked to train, checked against the run."""

    job: str
    run: Run
    patient_run: Run  # it waits an outage out, for when there is nothing else to do
    workload: Workload
    description: Description
    node_size: int = 1
    note: Path | None = None  # see `Lineage`

    @property
    def config(self) -> Options:
        return self.workload.options

    @property
    def device(self) -> Device:
        return self.workload.device

    @property
    def common_facts(self) -> dict[str, Any]:
        """What islands must agree on too."""
        options = {flag(name): value for name, value in self.config.shared().items()}
        return options | self.workload.identity()

    @property
    def facts(self) -> dict[str, Any]:
        """What all the workers of a group must agree on."""
        facts = self.common_facts
        facts["the peer protocol"] = PROTOCOL  # so that another release is never the incumbent
        facts["the device"] = self.device.torch_device.type
        if self.config.parallel == "hsdp":  # the nodes sum their gradients shard by shard
            facts[_NODE_SIZE] = self.node_size
        if self.config.exact:
            facts["the hardware"] = str(self.device)
        return facts

    def is_incumbent(self) -> bool:
        """Whether the run's latest generation was this very job's."""
        generations = self.patient_run.generations
        start = generations[generations.latest_number()].start()
        return start.get("job") == self.job and start.get("facts") == self.facts


def preflight(env: WorkerEnv, out: str, config: Options, open_workload: OpenWorkload) -> Task:
    device = Device.choose(config, env.gpu_index, env.size)
    run, note = Run(out, config.storage_timeout), env.note_on(out)
    try:
        Lineage(run, note).check_run()
        if config.wandb:
            require_wandb()
        workload = open_workload(run, device, env.local_rank == 0)
        description = workload.describe(run)
    except StorageError as error:
        raise UserError(str(error)) from None
    run.folder.check_writable("--out")
    return Task(env.job, Run(out), run, workload, description, env.node_size, note)


def vet(task: Task, peers: Peers, view: View) -> None:
    """Refuse to go on if workers with a better claim have other options or other storage."""
    me = view.me
    is_backed = any(status.progress and status.facts == me.facts for status in view.heard)
    for other in () if is_backed else view.known:
        if other.facts and other.facts != me.facts and _standing(other) >= _standing(me):
            raise UserError(_disagreement(me, other))
    witnesses = [(status.witness, status.node) for status in view.peers.values() if status.witness]
    if witnesses and not me.vetted:
        (generation, group), node = max(witnesses)
        check_same_storage(task.patient_run, generation, group, node)
        peers.update(vetted=True, witness=(generation, group))
        note_vetted()


def confirm_storage(task: Task, lineage: Lineage, peers: Peers) -> None:
    """A copy of the run folder passes `vet`, but does not get the generation of the join.

    This waits for that generation, so it needs a thread of its own.
    """
    known = peers.me.witness[0] if peers.me.witness else 0
    while lineage.generation <= known:
        if peers.me.exit_reason:
            return
        time.sleep(0.5)
    assert peers.me.group
    with suppress(StorageError):
        leader = peers.me.group.nodes[0]
        check_same_storage(task.run, lineage.generation, None, leader, 4 * VISIBLE_WITHIN_S)


def note_vetted() -> None:
    """`launch --detach` waits for this."""
    if path := os.environ.get(VETTED_FILE_VARIABLE):
        with suppress(OSError):
            Path(path).write_text("vetted")


def check_same_storage(
    run: Run, generation: int, group: str | None, node: str, patience_s: float = VISIBLE_WITHIN_S
) -> None:
    """With no `group`, any claim of that generation will do."""
    deadline = time.monotonic() + patience_s
    while not (start := run.generations[generation].start()) or group not in (
        None,
        start.get("group"),
    ):
        if time.monotonic() > deadline:
            raise other_storage(run, f"generation {generation}", node)
        time.sleep(0.2)


def other_storage(run: Run, unseen: str, node: str) -> UserError:
    return UserError(
        f"--out is not the same storage on all nodes: this one cannot see {unseen}, which node "
        f"{node} has written to {run}; use a shared drive or a bucket"
    )


def _standing(status: Status) -> tuple[bool, bool]:
    return status.progress is not None, status.incumbent


def _disagreement(me: Status, other: Status) -> str:
    name = next(n for n in other.facts | me.facts if other.facts.get(n) != me.facts.get(n))
    fix = "give all the same command"
    if name == _NODE_SIZE:
        fix = "--parallel hsdp needs as many on every node, so set --workers or --nproc-per-node"
    return (
        f"the nodes disagree: {name} is {me.facts.get(name)} on node {me.node}, but "
        f"{other.facts.get(name)} on node {other.node}; {fix}"
    )

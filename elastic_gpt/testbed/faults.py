"""Faults, applied to a local job one at a time, and what each one cost."""

import itertools
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from elastic_gpt.run.folder import Run
from elastic_gpt.run.snapshots import Damaged, Snapshot
from elastic_gpt.testbed.etcd import Etcd
from elastic_gpt.testbed.hosts import Host, Network, partition
from elastic_gpt.testbed.job import LocalJob, Step, count_redone
from elastic_gpt.testbed.nodes import Node

FAULTS = {
    "kill": "a node loses power",
    "terminate": "a node gets SIGTERM",
    "freeze": "a node stands still until the others have gone on, then thaws",
    "cut": "a node's cable is pulled until the others have gone on, then mended",
    "partition": "the nodes are split into two sides, of which one may lose etcd, then healed",
    "partition-kill": "a partition, in which a node loses power before it heals",
    "kill-twice": "a node loses power, and a second one while the others regroup",
    "join": "a node arrives",
    "damage": "every node loses power, and a bit flips in the newest snapshot",
    "restart-etcd": "etcd is killed, and starts again",
}
NEED_HOSTS = ("cut", "partition", "partition-kill")
NEED_THREE_NODES = ("kill-twice", "partition-kill")


@dataclass(frozen=True)
class Recovery:
    event: str
    nodes: int  # afterwards
    time: float
    before: Step  # the steps on either side of the pause
    after: Step
    step_s: float  # what a step takes when nothing happens
    steps_redone: int
    note: str = ""

    @property
    def pause_s(self) -> float:
        return max(0.0, self.after.time - self.before.time - self.step_s)


def useful_seconds(steps: list[Step], recoveries: list[Recovery]) -> float:
    """The time that went into the steps that the job still has."""
    pauses = {recovery.after: recovery.pause_s for recovery in recoveries}
    latest = {b.step: b.time - a.time - pauses.get(b, 0.0) for a, b in itertools.pairwise(steps)}
    return sum(seconds for number, seconds in latest.items() if number <= steps[-1].step)


def longest_pause(steps: list[Step], earlier_step_s: float) -> tuple[Step, Step, float]:
    """The steps on either side of it, and the usual step of the group that ended it.

    Until a newcomer is in, the smaller group takes its longer steps, and those are no pauses.
    """
    usual_s = {steps[-1].world: _step_seconds(steps)}
    gaps = [(a, b, usual_s.get(b.world, earlier_step_s)) for a, b in itertools.pairwise(steps)]
    return max(gaps, key=lambda gap: gap[1].time - gap[0].time - gap[2])


def _step_seconds(steps: list[Step]) -> float:
    return statistics.median(b.time - a.time for a, b in itertools.pairwise(steps[-4:]))


def _hosts(nodes: list[Node]) -> list[Host]:
    return [node.host for node in nodes if node.host]


class Saboteur:
    """The job must have one worker a node, and print every step."""

    def __init__(
        self,
        job: LocalJob,
        run: Run,
        etcd: Etcd,
        network: Network | None,
        max_nodes: int,
        seed: int = 0,
        outage_s: float = 5.0,
    ) -> None:
        self._job, self._run, self._etcd, self._network = job, run, etcd, network
        self._max_nodes, self._outage_s = max_nodes, outage_s
        self._random, self._phases = random.Random(seed), random.Random(seed)
        self._hosts: list[Host] = []

    def start(self, nodes: int) -> None:
        for _ in range(nodes):
            self._add_node()
        self._job.wait_for_steps(nodes)

    def draw(self) -> str:
        """A fault that can strike as things stand. Joins weigh more, to make up for the losses,
        and so do partitions while there are nodes enough for a side of two."""
        nodes = len(self._job.live_nodes())
        names = ["damage", "restart-etcd"]
        names += ["join"] * 3 * (nodes < self._max_nodes)
        names += ["kill", "terminate", "freeze", "cut", "partition"] * (nodes > 1)
        names += ["kill-twice", "partition", "partition", "partition-kill"] * (nodes > 2)
        return self._random.choice([n for n in names if self._network or n not in NEED_HOSTS])

    def apply(self, fault: str) -> Iterator[Recovery]:
        """Strike, and wait until training goes on. Some faults first need a node more or less."""
        nodes = len(self._job.live_nodes())
        if fault == "damage":
            yield self._measure(fault, nodes, self._lose_all_and_damage)
        elif fault == "restart-etcd":
            yield self._measure(fault, nodes, self._restart_etcd)
        elif fault == "join":
            if nodes == self._max_nodes:
                yield from self.apply("terminate")
            yield self._measure(fault, len(self._job.live_nodes()) + 1, self._add_node)
        else:
            for _ in range(2 + (fault in NEED_THREE_NODES) - nodes):
                yield from self.apply("join")
            yield from (self._partition if "partition" in fault else self._remove_node)(fault)

    def _remove_node(self, fault: str) -> Iterator[Recovery]:
        live = self._job.live_nodes()
        victim, rest = self._random.choice(live), len(live) - 1
        if fault == "kill":
            yield self._measure(fault, rest, victim.kill)
        elif fault == "kill-twice":
            second = self._random.choice([node for node in live if node is not victim])
            yield self._measure(fault, rest - 1, lambda: self._kill_twice(victim, second))
        elif fault == "terminate":
            yield self._measure(fault, rest, lambda: victim.signal_agent(signal.SIGTERM))
            victim.wait()
        elif fault == "freeze":
            yield self._measure(fault, rest, victim.freeze)
            yield self._come_back("thaw", victim, victim.thaw)
        else:
            assert victim.host
            yield self._measure(fault, rest, victim.host.cut)
            yield self._come_back("mend", victim, victim.host.mend)

    def _partition(self, fault: str) -> Iterator[Recovery]:
        live, leader, network = self._job.live_nodes(), self._job.leader(), self._network
        assert network
        order = self._random.sample([node for node in live if node is not leader], len(live) - 1)
        order.insert(self._random.choice([0, len(order)]), leader)
        size = self._random.randint(1, len(live) // 2)
        sides = order[:size], order[size:]
        without_etcd = self._random.choice([*sides, []])
        before = self._run.generations.latest_number()

        def split() -> None:
            for host in _hosts(without_etcd):
                host.cut_from(network)
            partition(*map(_hosts, sides))

        def winner() -> list[Node]:
            return self._job.wait_for(lambda: self._side_in_charge(sides, before), "a side to win")

        def heal() -> None:
            for host in _hosts(live):
                host.mend()

        note = " | ".join(
            " ".join(node.name + " (leader)" * (node is leader) for node in side)
            + " without etcd" * (side is without_etcd)
            for side in sides
        )
        yield replace(self._measure(fault, lambda: len(winner()), split), note=note)
        if fault == "partition-kill":
            working = winner()  # if that is one node, its steps would die with it
            victim = self._random.choice([node for node in order if [node] != working])
            rest = len(working) - (victim in working)
            yield replace(self._measure("kill", rest, victim.kill), note=victim.name)
        yield self._measure("heal", len(self._job.live_nodes()), heal)

    def _side_in_charge(self, sides: Iterable[list[Node]], after: int) -> list[Node] | None:
        """The larger side gets to claim the run first, but either may win."""
        latest = self._run.generations[self._run.generations.latest_number()]
        members = {member.rpartition("-")[0] for member in latest.start().get("members", [])}
        matches = (side for side in sides if {node.name for node in side} == members)
        return next(matches, None) if latest.number > after else None

    def _kill_twice(self, first: Node, second: Node) -> None:
        second.freeze()  # so that the regrouping cannot be over before it dies
        first.kill()
        time.sleep(self._random.uniform(0.05, 0.3))
        second.kill()

    def _come_back(self, event: str, node: Node, action: Callable[[], None]) -> Recovery:
        def revive() -> None:
            action()
            node.start()  # a stock agent exits when it loses etcd

        return self._measure(event, len({node, *self._job.live_nodes()}), revive)

    def _measure(
        self, event: str, nodes: int | Callable[[], int], action: Callable[[], object]
    ) -> Recovery:
        """`nodes` is how many train afterwards, or a function that finds that out."""
        job = self._job
        job.catch_up()
        # Waits end at a step's line, but a fault may strike at any point of a step.
        earlier_step_s = _step_seconds(job.steps)
        time.sleep(self._phases.uniform(0, earlier_step_s))
        job.catch_up()
        first, struck = len(job.steps) - 1, time.time()
        action()
        nodes = nodes() if callable(nodes) else nodes
        job.wait_for_steps(nodes, count=4)
        steps = job.steps[first:]
        before, after, step_s = longest_pause(steps, earlier_step_s)
        return Recovery(event, nodes, struck, before, after, step_s, count_redone(steps))

    def _add_node(self) -> None:
        host = None
        if self._network:
            taken = [node.host for node in self._job.live_nodes()]
            if all(host in taken for host in self._hosts):
                self._hosts.append(self._network.add_host())
            host = next(host for host in self._hosts if host not in taken)
        self._job.add_node(host)

    def _restart_etcd(self) -> None:
        self._etcd.kill()
        time.sleep(self._outage_s)
        self._etcd.start()

    def _lose_all_and_damage(self) -> None:
        self._job.wait_for(lambda: len(self._whole_snapshots()) > 1, "a snapshot to fall back to")
        live = self._job.live_nodes()
        for node in live:
            node.freeze()  # all first, or a survivor would save
        for node in live:
            node.kill()
        newest = self._whole_snapshots()[0]
        name = self._random.choice(newest.manifest["weights"] + newest.manifest["optimizer"])[
            "file"
        ]
        data = bytearray(newest.folder.read(name))
        data[self._random.randrange(len(data))] ^= 1
        newest.folder.publish(name, data)
        for _ in live:
            self._add_node()

    def _whole_snapshots(self) -> list[Snapshot]:
        whole = []
        for snapshot in self._run.snapshots.committed():
            try:
                snapshot.verify()
            except Damaged:
                continue
            whole.append(snapshot)
        return whole

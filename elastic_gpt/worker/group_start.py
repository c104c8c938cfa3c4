"""From a group that has just connected to a loop that is ready to run."""

import time
from collections import Counter
from typing import Any, TypedDict

from elastic_gpt.distributed.agents import Agent
from elastic_gpt.distributed.messages import Group
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.stall_timer import PATIENCE_S, REGROUP_S, StallTimer
from elastic_gpt.distributed.worker_env import process_start_time
from elastic_gpt.distributed.world import World
from elastic_gpt.errors import warn
from elastic_gpt.run.generations import Record
from elastic_gpt.training.catch_up import catch_up
from elastic_gpt.training.pace import Join
from elastic_gpt.training.restore import Restored
from elastic_gpt.training.saver import Saved
from elastic_gpt.training.schedule import budget_warnings
from elastic_gpt.training.step import StepSettings
from elastic_gpt.worker.cold_start import cold_start
from elastic_gpt.worker.preflight import note_vetted
from elastic_gpt.worker.recorder import Term
from elastic_gpt.worker.replica import Replica

_CLAIM_S = 0.3  # how long a contested group waits to hear whether it has the run


class Card(TypedDict):
    """What each member tells the others at the start of a group."""

    label: str | None
    era: int
    position: int
    is_current: bool
    generation: int
    step: int
    groups: list[str]
    arithmetic: str
    precision: str
    peak_flops: float | None
    speed: float | None
    extras: dict[str, Any]  # what a newcomer takes over together with the state


def start_group(
    replica: Replica, group: Group, world: World, peers: Peers, timer: StallTimer, agent: Agent
) -> tuple[StepSettings, Join | None]:
    """Every rank calls this. Afterwards all hold the same state, and the leader is recording."""
    state, metrics, began = replica.state, replica.metrics, time.time()
    timer.note("catching up", REGROUP_S)
    state.layout.enter(group.id, world)
    cards = world.all_gather_json(_card(replica, peers))
    replica.lineage.add([*(name for card in cards for name in card["groups"]), group.id])
    donor = _choose_donor(cards)
    term = Term(group, world.rank, _start_record(replica, group, agent.launch))
    restored = Restored(kept_memory=True)
    if not group.warm:
        timer.note("taking the run over and loading it", PATIENCE_S)
        replica.recorder.step_down()
        held, listed = cards[donor], agent.directory().nodes
        sees_all = not agent.lists_live_nodes or all(n.name in group.nodes for n in listed)
        in_memory = (held["era"], held["step"]) if held["label"] else None
        term.generation, restored = cold_start(replica, world, term, in_memory, sees_all)
        peers.update(vetted=True, witness=(term.generation.number, group.id))
        note_vetted()
    if restored.kept_memory:
        behind = [rank for rank, card in enumerate(cards) if card["label"] != cards[donor]["label"]]
        catch_up(state, world, timer, donor, behind)
        _inherit(replica, cards, donor, is_behind=world.rank in behind)
    peers.update(progress=replica.progress)
    world.barrier()

    step = state.progress.step
    term.record |= {"step": step, "era": replica.era}
    term.stepped_at = max(
        card["extras"]["stepped_at"] for card in cards if card["label"] or not group.warm
    )
    launched = began if group.warm else process_start_time()
    budget = str(state.progress.budget)
    replica.events.track(leads=world.rank == 0)
    replica.events.record(
        "start", step, world_size=world.size, budget=budget, launched=launched, joined=began
    )
    peaks = [card["peak_flops"] or 0.0 for card in cards]
    line = _regrouped(replica, term) if group.warm else _header(replica, term, restored)
    join = _join(replica, term)
    metrics.begin(world.rank, world.size, sum(peaks) * all(peaks), group.nodes[0])
    replica.recorder.begin(term)
    if group.head_start_s is not None and group.warm:
        timer.note("claiming the run", REGROUP_S)
        if world.rank == 0:
            term.settled.wait(group.head_start_s + _CLAIM_S)
        world.barrier()
    metrics.say(line)
    if world.rank == 0 and not restored.kept_memory:
        for sentence in budget_warnings(state.config, replica.schedule.windows, state.progress):
            warn(sentence)
    settings = StepSettings(
        replica.micro_batch,
        group.id,
        scales_loss=any(card["precision"] == "fp16" for card in cards),
        has_mixed_hardware=not state.config.exact and len({c["arithmetic"] for c in cards}) > 1,
        speeds=tuple(card["speed"] for card in cards[:: world.shards]),
    )
    return settings, join


def _join(replica: Replica, term: Term) -> Join | None:
    """Only where nodes were added to a group that had shown its speed, and none was lost."""
    news, group = replica.metrics.news, term.group
    before = {node["node"] for node in news.get("nodes", ())}
    newcomers = tuple(node for node in group.nodes if node not in before)
    if before and before < set(group.nodes) and (speed := news.get("typical_tokens_per_s")):
        return Join(newcomers, speed)
    return None


def _card(replica: Replica, peers: Peers) -> Card:
    state, device, metrics = replica.state, replica.state.device, replica.metrics
    return Card(
        label=state.label,
        era=replica.era,
        position=state.progress.position,
        is_current=peers.me.is_current,
        generation=replica.lineage.generation,
        step=state.progress.step,
        groups=replica.lineage.groups[-16:],
        arithmetic=device.arithmetic(),
        precision=device.precision,
        peak_flops=device.peak_flops,
        speed=replica.speed,
        extras={
            "run_id": replica.run_id,
            "saved": replica.saver.saved,
            "evaluated_step": metrics.evaluated_step,
            "stepped_at": metrics.stepped_at,
            "news": metrics.news,
        },
    )


def _choose_donor(cards: list[Card]) -> int:
    """The rank whose state the group goes on from: the furthest, even if it was fenced."""
    holders = Counter(card["label"] for card in cards)

    def merit(rank: int) -> tuple[object, ...]:
        card = cards[rank]
        has_state, usual = card["label"] is not None, holders[card["label"]]
        return has_state, card["era"], card["position"], card["is_current"], usual, -rank

    return max(range(len(cards)), key=merit)


def _inherit(replica: Replica, cards: list[Card], donor: int, is_behind: bool) -> None:
    extras, metrics = cards[donor]["extras"], replica.metrics
    current = [card["extras"] for card in cards if card["is_current"]] or [extras]
    replica.lineage.learn(max(card["generation"] for card in cards))
    replica.era = cards[donor]["era"]
    replica.run_id = extras["run_id"]
    replica.saver.saved = max(Saved(*card["saved"]) for card in current)
    metrics.evaluated_step = max(card["evaluated_step"] for card in current)
    if is_behind:
        metrics.news = extras["news"]


def _start_record(replica: Replica, group: Group, launch: str) -> Record:
    task = replica.task
    return {
        "job": task.job,
        "launch": launch,
        "group": group.id,
        "in_place": group.warm,
        "members": [member.node for member in group.members],
        "peer_timeout": task.config.peer_timeout_s,
        "heartbeat_interval": task.run.generations.heartbeat_interval_s,
        "options": task.description.options,
        **task.data.record(),
        "facts": task.facts,
    }


def _workers(term: Term) -> str:
    count = len(term.group.members)
    workers = f"{count} worker{'s' * (count > 1)}"
    return f"{workers}, too few to train, so waiting for more nodes" if term.group.idle else workers


def _regrouped(replica: Replica, term: Term) -> str:
    pause_s = max(0.0, time.time() - term.stepped_at)
    return (
        f"{term.group.cause}; going on from step {replica.state.progress.step} with "
        f"{_workers(term)}, {pause_s:.2f} s after the last step"
    )


def _header(replica: Replica, term: Term, restored: Restored) -> str:
    assert term.generation
    state, task, config = replica.state, replica.task, replica.state.config
    verb = "resuming" if restored.snapshot or restored.kept_memory else "starting"
    cause = term.record.get("cause")
    return (
        f"{f'{cause}; ' if cause else ''}"
        f"training a GPT of {state.model.parameter_count():,} parameters on {task.data} "
        f"({task.data.train_tokens:,} tokens) for {state.progress.budget}: {_workers(term)} "
        f"({state.device}), global batch {config.global_batch} x {config.model.context} tokens, "
        f"generation {term.generation.number}, {verb} at step {state.progress.step}"
        + (", from a copy on a node's own disk" if restored.is_local else "")
    )

"""All that a worker builds once and keeps from group to group."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.shard_group import ShardGroup
from elastic_gpt.engine.evaluation import Evaluator
from elastic_gpt.engine.metrics import Metrics
from elastic_gpt.engine.referee import Referee
from elastic_gpt.engine.saver import Saver
from elastic_gpt.engine.schedule import Schedule
from elastic_gpt.engine.state import State
from elastic_gpt.engine.worker.local_copy import offers_for
from elastic_gpt.engine.worker.preflight import Task
from elastic_gpt.engine.worker.recorder import Recorder
from elastic_gpt.errors import write_line
from elastic_gpt.run.generations import Record
from elastic_gpt.run.lineage import Lineage
from elastic_gpt.run.rules import Mark
from elastic_gpt.telemetry.event_writer import EventWriter
from elastic_gpt.telemetry.wandb import Tracker


@dataclass
class Replica:
    task: Task
    state: State
    lineage: Lineage
    events: EventWriter
    metrics: Metrics
    recorder: Recorder
    saver: Saver
    micro_batch: int
    # What the next group may do better to load: each `name`, its `era` and whether it `is_local`.
    offers: list[Record] = field(default_factory=list)
    referee: Referee | None = None  # of its last group
    evaluator: Evaluator | None = None  # likewise
    disputes: Counter[int] = field(default_factory=Counter)  # by the step that it went back to
    speed: float | None = None  # in samples a second, if its last group's shares went by speed

    @classmethod
    def build(cls, task: Task, peers: Peers, shards: ShardGroup | None = None) -> "Replica":
        config, run, me, lineage = task.config, task.run, peers.me, Lineage(task.run, task.note)
        if task.workload.compiles and not me.local_rank:
            write_line(sys.stdout, f"{me.name} compiles the model first; --no-compile skips that")
        state = State(task.workload, shards)
        events = EventWriter(
            run.folder, partial(Tracker, run, config.wandb) if config.wandb else None
        )
        metrics = Metrics(state, events, None if me.local_rank else me.node)
        recorder = Recorder(
            run, lineage, events, peers, lambda: metrics.news, lambda: saver.further()
        )
        on_failed = recorder.health.note_failed_snapshot
        saver: Saver = Saver(state, run, lineage, metrics.snapshot, on_failed, recorder.look_again)
        offers = [] if me.local_rank else offers_for(task.patient_run)
        parts = (lineage, events, metrics, recorder, saver)
        return cls(task, state, *parts, config.max_micro_batch, offers)

    @property
    def schedule(self) -> Schedule:
        return self.task.workload.schedule

    @property
    def progress(self) -> Mark | None:
        """For this worker's status."""
        if self.state.label is None:
            return None
        return Mark(self.lineage.era, self.state.progress.step)

"""A group in which nobody holds the present state takes the run over, and loads a snapshot."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from elastic_gpt.data.dataset import Dataset
from elastic_gpt.data.mixture import single_source_history
from elastic_gpt.distributed.messages import Exit, ExitReason
from elastic_gpt.distributed.world import World
from elastic_gpt.errors import Error, StorageError, UserError, warn
from elastic_gpt.run import recipe, takeover
from elastic_gpt.run.folder import HELD_OUT_CHARACTERS, Run
from elastic_gpt.run.generations import Generation, Record, Replaced
from elastic_gpt.tokenizer import Tokenizer
from elastic_gpt.training import stability
from elastic_gpt.training.metrics import OF_ONE_GROUP
from elastic_gpt.training.restore import Restored, restore
from elastic_gpt.training.saver import Saved
from elastic_gpt.training.schedule import Progress
from elastic_gpt.worker.exits import restart_job
from elastic_gpt.worker.local_copy import LocalCopy
from elastic_gpt.worker.preflight import Task, check_same_storage
from elastic_gpt.worker.recorder import Term
from elastic_gpt.worker.replica import Replica

_HELD_OUT_BLOCK = 2**16


def cold_start(
    replica: Replica, world: World, term: Term, in_memory: tuple[int, int] | None, sees_all: bool
) -> tuple[Generation, Restored]:
    """Every rank calls this. `in_memory` is the era and step of a state that was fenced, and
    `sees_all` says that the job has no node outside this group."""
    task, state, record = replica.task, replica.state, term.record
    members, was_fenced = record["members"], in_memory is not None
    run = task.patient_run

    def pause(seconds: float) -> None:
        time.sleep(seconds)
        world.check()

    number, replica.run_id, replica.era = world.run_on_leader(
        lambda: take_over(task, record, pause, was_fenced, not term.group.idle, sees_all)
    )
    step_in_memory = in_memory[1] if in_memory and in_memory[0] == replica.era else None
    check_same_storage(run, number, record["group"], members[0])
    with _recording_failure(run.generations[number], world.rank):
        world.run_on_leader(
            lambda: takeover.check_for_progress(run, run.generations[number], task.job)
        )
        local = LocalCopy(replica.run_id).snapshots
        restored = restore(state, world, run, task.data.first, members, local, step_in_memory)
    replica.lineage.learn(number)
    replica.saver.damaged = restored.damaged
    if not restored.kept_memory:
        progress = replica.schedule.with_budget(state.progress, task.config.budget)
        progress = _with_mixture(progress, task)
        with state.changing(progress, state.label):
            replica.saver.saved = Saved(
                -1 if restored.is_local else progress.step, progress.seconds
            )
        is_spent = replica.schedule.spent(progress) >= 1
        replica.metrics.evaluated_step = -1 if is_spent else progress.step
        replica.metrics.news = world.run_on_leader(lambda: _news(run, number, restored))
    return task.run.generations[number], restored


def take_over(
    task: Task,
    record: Record,
    pause: takeover.Pause = time.sleep,
    was_fenced: bool = False,
    can_train: bool = True,
    sees_all: bool = True,
) -> tuple[int, str, int]:
    """Claim the next generation, and create the run if need be.

    Returns that generation, the run's id and the era.
    """
    run, job, launch = task.patient_run, task.job, record["launch"]
    latest = run.generations[run.generations.latest_number()]
    start, had_ended = latest.start(), latest.end() is not None
    if was_fenced and start.get("job") == job and start.get("launch") != launch and not had_ended:
        raise Exit(restart_job("the job has gone on without this node"))
    number = takeover.wait_for_turn(
        run, job, launch, pause, can_train=can_train, may_be_cut_off=not sees_all
    )
    previous = run.generations[number - 1]
    start, end = previous.start(), previous.end() or {}
    is_over = start.get("job") == job and end.get("outcome") in ("finished", "stopped")
    if is_over and (was_fenced or not had_ended):
        raise Exit(ExitReason(end["outcome"], end["cause"], job_wide=True))

    goes_on = start.get("job") == job and start.get("facts") == task.facts
    record["era"] = start.get("era", number) if goes_on else number
    record |= {"changes": _changes(task, record), "cause": _who_joined(start, record)}
    try:
        generation = takeover.begin(run, number, record)
    except UserError:
        if run.generations[number].start().get("job") == job:
            raise Replaced(f"other nodes of this job have claimed generation {number}") from None
        raise
    if run.read_description() is None:
        run.create(
            task.description, task.data.first.tokenizer_json, _held_out_text(task.data.first)
        )
    task.data.describe(run, task.config)  # another job may have created it meanwhile
    for source in task.data.sources if task.data.is_mixture else ():
        run.add_held_out(source.dataset.fingerprint, _held_out_text(source.dataset))
    for change in record["changes"]:
        warn(recipe.describe(change))
    return generation.number, run.description.run_id, record["era"]


@contextlib.contextmanager
def _recording_failure(generation: Generation, rank: int) -> Iterator[None]:
    """All ranks fail alike here, and none has a state whose rescue would record the end."""
    try:
        yield
    except Error as error:
        if rank == 0:
            with contextlib.suppress(StorageError):
                generation.record_end(rank, "failed", str(error), None)
        raise


def _with_mixture(progress: Progress, task: Task) -> Progress:
    """Weights that differ from the snapshot's hold from its position on."""
    first = task.patient_run.description.data_fingerprint
    before = progress.mixture or single_source_history(first)
    history = task.data.mixture(task.config, before, progress.position, first).history
    if history != before:
        progress = stability.forget_losses(progress)
    elif not task.data.is_mixture:
        return progress
    return dataclasses.replace(progress, mixture=history)


def _changes(task: Task, record: Record) -> list[recipe.Change]:
    before = recipe.Recipe.of(task.patient_run)
    if before is None:
        return []
    after = record["options"] | {"data": record["data"], "mix": record.get("mix")}
    return recipe.changes(before.options | {"data": before.data, "mix": before.mix}, after)


def _who_joined(before: Record, record: Record) -> str:
    """On torch's own backends, a join is a restart."""
    old, new = before.get("members", []), list(dict.fromkeys(record["members"]))
    newcomers = [node for node in new if node not in old]
    if before.get("job") != record["job"] or newcomers == new:
        return ""
    return ", and ".join(f"node {node} joined" for node in newcomers)


def _news(run: Run, number: int, restored: Restored) -> Record:
    """What the heartbeat begins with. This is also where lost steps are told."""
    step = restored.snapshot.step if restored.snapshot else 0
    previous = run.generations[number - 1]
    beat, end = previous.heartbeat(), previous.end() or {}
    reached = max(beat.get("step") or 0, end.get("step") or 0)
    if reached > step:
        why = end.get("cause") or "all its workers vanished before they could save"
        why = "later snapshots are damaged" if restored.damaged else why
        warn(
            f"{reached - step} steps are lost: generation {previous.number} reached step "
            f"{reached}, but the run goes on from step {step}, because {why}"
        )
    kept = ("held_out_loss", "loss", "learning_rate", "blow_up") if reached <= step else ()
    news = {key: beat[key] for key in (*kept, *OF_ONE_GROUP) if key in beat}
    if restored.snapshot and not restored.is_local:
        news["snapshot_step"] = step
    return news


def _held_out_text(dataset: Dataset) -> Iterator[str]:
    """The first held-out documents, so that the run can be evaluated without its data set."""
    tokenizer = Tokenizer.from_json(dataset.tokenizer_json)
    room = HELD_OUT_CHARACTERS
    document: list[int] = []
    for start in range(0, len(dataset.valid), _HELD_OUT_BLOCK):
        count = min(_HELD_OUT_BLOCK, len(dataset.valid) - start)
        for token in dataset.valid.read(start, count).tolist():
            # A character is four tokens at most, which bounds what one vast document costs.
            if token != tokenizer.end_of_text and len(document) <= 4 * room:
                document.append(token)
                continue
            if text := tokenizer.decode(document)[:room]:
                yield text
            room, document = room - len(text), []
            if not room:
                return
    if document:  # imported token files need not end with an end of text
        yield tokenizer.decode(document)[:room]

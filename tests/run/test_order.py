"""Which snapshot is the newest, and which a rollback has left behind."""

import numpy as np
import pytest

from elastic_gpt.run import takeover
from elastic_gpt.run.folder import Run
from elastic_gpt.run.snapshots import SnapshotName

FACTS = {"--steps": 999}


@pytest.fixture
def run(tmp_path):
    return Run(str(tmp_path))


def begin(run, *steps, **record):
    generation = takeover.begin(run, run.generations.latest_number() + 1, record)
    for step in steps:
        tensors = [("w", np.zeros(1, "f4"))]
        run.snapshots.write(SnapshotName(generation.number, step, 0), {}, tensors, tensors)
    return generation


def roll_back(run, step, source, skipped=0):
    back = {"step": step, "source": source, "skipped_batches": skipped}
    begin(run, step, rollback=back).record_end(0, "stopped", "rolled back", step)


def places(names):
    return [(name.generation, name.step) for name in names]


def test_the_furthest_is_the_newest_whichever_job_wrote_it_until_the_options_change(run):
    begin(run, 400, job="one", facts=FACTS)
    begin(run, 101, job="another", facts=FACTS)
    assert places(run.snapshots.names()) == [(1, 400), (2, 101)]
    begin(run, 50, job="another", facts={"--steps": 60})
    assert places(run.snapshots.names()) == [(3, 50), (1, 400), (2, 101)]


def test_a_claim_that_was_cut_short_or_is_lost_changes_no_order(run):
    begin(run, 400, facts=FACTS)
    run.generations[2].folder.publish("start.json", b"")
    begin(run, 101, facts=FACTS).folder.delete("start.json")
    begin(run, 200, facts=FACTS)
    assert places(run.snapshots.names()) == [(1, 400), (4, 200), (3, 101)]


def test_only_the_ancestors_of_a_rollback_can_be_resumed(run):
    begin(run, 10, 20, 30, facts=FACTS)
    roll_back(run, 10, source=1)
    begin(run, 15, facts=FACTS)
    assert places(run.resumable()) == [(3, 15), (2, 10), (1, 10)]
    roll_back(run, 30, source=1)
    assert places(run.resumable()) == [(4, 30), (1, 10)]


def test_nothing_from_before_a_skip_is_resumed_and_half_a_rollback_counts_for_nothing(run):
    begin(run, 10, 20, facts=FACTS)
    begin(run, rollback={"step": 10, "source": 1})
    assert places(run.resumable()) == [(1, 20), (1, 10)]
    roll_back(run, 20, source=1, skipped=5)
    assert places(run.resumable()) == [(3, 20)]

"""Writes to the run fail for a while. Afterwards the run folder is as it should be."""

import contextlib
import re

import pytest

from tests.jobs import status


class PinOutage:
    """From the first pin on, pins fail until the node turns to another snapshot, or insists."""

    def __init__(self):
        self.step, self.refusals, self.is_over = None, 0, False

    def __call__(self, request):
        written = request.method == "PUT" and re.search(r"/g\d+-s(\d+)-", request.path)
        if not written or self.is_over:
            return False
        step, is_pin = int(written[1]), request.path.endswith(".pin")
        if self.step is None and is_pin:
            self.step = step
        self.is_over = self.step not in (None, step) or self.refusals == 24
        self.refusals += is_pin and not self.is_over
        return is_pin and not self.is_over


def test_a_milestone_whose_pin_fails_is_kept(make_job, shared_bucket):
    job = make_job(
        out=f"{shared_bucket.url}/run", snapshot_every=10, keep_every=20, keep_snapshots=1
    )
    shared_bucket.refuses = outage = PinOutage()
    job.start(1, env=shared_bucket.variables("node") | {"AWS_MAX_ATTEMPTS": "1"})
    job.wait_for(lambda: outage.is_over, "the pin to fail")
    later = job.reached(*job.nodes) + 20
    job.wait_for(lambda: job.saved() >= later, "more snapshots")
    job.stop()

    milestone = min(event["step"] for event in job.events("snapshot") if event["step"] >= 20)
    kept = {snapshot.name.step: snapshot for snapshot in job.run.snapshots.committed()}
    assert milestone in kept, job.output()
    assert kept[milestone].name in job.run.snapshots.pinned()  # and not just for its age
    kept[milestone].verify()


@pytest.mark.slow
def test_a_full_disk_leaves_no_empty_generations(small_disk, make_job):
    job, filler = make_job(out=small_disk / "run"), small_disk / "filler"
    nodes = job.start(2)
    before, until = status(job.out).generation, job.reached(*nodes) + 80

    def stays_full():
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while file.write(bytes(2**20)):  # again and again: a write in flight frees a block
                pass
        return job.reached(*nodes) >= until

    job.wait_for(stays_full, "steps on a full disk")
    filler.unlink()
    job.wait_for(lambda: status(job.out).step >= until, "a heartbeat")
    job.end_undisturbed(world=2, redone=None)

    generations = list(job.run.generations.newest_first())
    assert [each.number for each in generations if not each.start()] == [], job.output()
    assert len(generations) - before <= 3, job.output()
    assert job.steps_redone() == 0

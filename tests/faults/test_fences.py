"""Writers whose time is over, and rivals, leave the run's newest snapshot as it should be."""

import shutil

import pytest

from elastic_gpt.cli import main
from elastic_gpt.run.folder import Run
from elastic_gpt.storage import Folder
from tests.jobs import leave_at, logged, status, train
from tests.training_fixtures import small


@pytest.mark.parametrize("is_replaced", [True, False], ids=["a new run", "nothing"])
def test_a_job_whose_run_is_deleted_saves_to_its_own_disk_and_fails(
    make_job, shared_bucket, is_replaced
):
    job = make_job(out=f"{shared_bucket.url}/run", snapshot_every=20)
    (old,) = job.start(1, env=shared_bucket.variables("old"))
    job.wait_for(job.saved, "a snapshot")
    old.freeze()  # as if all this fell between two of its requests
    reached, bucket = job.reached(old), Folder(shared_bucket.url)
    job.wait_for(lambda: bucket.delete("run") or not bucket.names(), "the run to be gone")
    if is_replaced:
        train(job.data, job.out, small(steps=3, seed=7))
    theirs = job.newest()
    old.thaw()

    job.wait_for(lambda: old.returncode is not None or job.newest() != theirs, "the old job's end")
    assert job.newest() == theirs, job.output()
    assert old.returncode != 0, job.output()
    assert job.rescued(old) >= max(reached, job.reached(old)), job.output()
    if is_replaced:
        final = status(job.out)
        assert (final.state, final.step, final.generation) == ("finished", 3, 1)
        assert main(["snapshots", job.out, "--verify"]) == 0


@pytest.mark.parametrize("backend", ["etcd3", pytest.param("etcd", marks=pytest.mark.slow)])
def test_a_restart_begins_no_new_run_in_place_of_a_deleted_one(make_job, backend):
    job = make_job(backend, restarts=1)
    (node,) = job.start(1)
    node.freeze()
    shutil.rmtree(job.out)
    node.workers()[0].kill()
    node.thaw()

    job.wait_for(lambda: node.returncode is not None or job.run.read_id(), "the job's end")
    assert job.run.folder.names() == [], job.output()
    assert node.returncode != 0 and "is no longer at" in node.output()


def test_another_job_is_refused_while_the_first_still_loads(make_job):
    job = make_job(peer_timeout=3)
    train(job.data, job.out, job.options, **leave_at(6))
    loading = job.fault("hold", "load")
    first = job.add(faults=[loading])
    job.trigger(loading)
    claimed = status(job.out).generation

    second = job.add(launch=["--rdzv-id=another"])
    job.wait_for(
        lambda: second.returncode is not None or status(job.out).generation > claimed,
        "the second job's fate",
    )
    assert status(job.out).generation == claimed, job.output()
    assert second.returncode != 0, job.output()
    job.release(loading)
    job.end_undisturbed(world=1, redone=None)
    assert (job.printed(first)[0], job.printed(second)) == (6, [])


@pytest.mark.slow
def test_an_upload_that_hung_across_a_rollback_changes_nothing(make_job):
    job = make_job(snapshot_every=10, keep_snapshots=1000, peer_timeout=2, eval_every=0)
    upload = job.fault("hold", "snapshot")
    (node,) = job.start(1, faults=[upload])
    early = job.wait_for(job.saved, "an early snapshot")
    job.pace(0, node)
    job.wait_for(lambda: job.reached(node) > early + 200, "many more steps")
    job.pace(0.1, node)
    job.trigger(upload)
    node.freeze()
    hung = job.run.snapshots.names()[0].step
    assert main(["snapshots", job.out, f"--rollback={early}"]) == 0
    node.thaw()
    job.wait_for(lambda: job.printed(node)[-1] < hung - 100, "steps from the early snapshot")
    job.release(upload)

    later = job.printed(node)[-1] + 20
    job.wait_for(
        lambda: job.saved() >= later or job.printed(node)[-1] > later + 80, "periodic snapshots"
    )
    assert later <= job.saved() < hung, job.output()
    job.end_undisturbed(world=1, redone=None)
    assert job.saved() < hung


def test_a_damaged_rollback_does_not_resume_the_abandoned_branch(story_data, tmp_path):
    out, options = tmp_path / "run", small(steps=12, exact=True, snapshot_every=4)
    train(story_data, out, options, **leave_at(11))
    run = Run(str(out))
    early = min(snapshot.name.step for snapshot in run.snapshots.committed())
    assert early < 10
    assert main(["snapshots", str(out), f"--rollback={early}"]) == 0
    newest = next(run.snapshots.committed())
    newest.folder.publish(newest.manifest["weights"][0]["file"], b"damaged")

    output = train(story_data, out, options)
    assert min(logged(output)) == early + 1, output

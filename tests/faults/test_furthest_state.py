"""Two faults at once. The furthest state survives, and a run that says it has finished has."""

import signal

import pytest

from elastic_gpt.testbed.hosts import partition
from tests.jobs import PATIENCE_S, status

pytestmark = pytest.mark.slow


def start_in_a_bucket(job, network, bucket, faults_of_c=()):
    """Three nodes, which the bucket knows as "a", "b" and "c"."""
    nodes = [
        job.add(network.add_host(), env=bucket.variables(name), faults=faults)
        for name, faults in zip("abc", [(), (), faults_of_c], strict=True)
    ]
    job.wait_for_steps(world=3)
    job.by_rank()
    return nodes


def test_a_node_that_finishes_while_cut_off_does_not_end_the_job_short(
    make_job, network, shared_bucket
):
    job = make_job(nodes="1:3", out=f"{shared_bucket.url}/run", steps=200, eval_every=0)
    a, b, c = start_in_a_bucket(job, network, shared_bucket)
    job.pace(0.5, b, c)
    job.pace(0, a)
    shared_bucket.down_for = {"a"}
    a.host.cut()
    job.wait_for(lambda: job.reached(a) == 200, "the lone node's last step")
    job.wait_for(lambda: len(status(job.out).members) == 2, "the others' generation")

    a.host.mend()  # it hears the others before the bucket answers it
    later = job.reached(b, c) + 30
    job.wait_for(lambda: a.returncode is not None or job.reached(b, c) > later, "its return")
    shared_bucket.down_for = set()
    b.kill()
    job.pace(0, c)

    assert c.wait(PATIENCE_S) == 0, job.output()
    a.wait(PATIENCE_S)
    final = status(job.out)
    assert (final.state, final.snapshot_step) == ("finished", 200), job.output()
    job.assert_undisturbed(redone=None)


def test_a_node_that_lost_the_claim_saves_when_it_is_the_last(make_job, network):
    job = make_job(peer_timeout=4)
    mount = job.folder / "mount of b"
    a = job.add(network.add_host())
    b = job.add(network.add_host(), env={"BROKEN": str(mount)})
    job.wait_for_steps(world=2, count=10)
    job.by_rank()
    together = job.reached(a, b)
    mount.write_text("hang")  # until the other has won
    b.host.cut()
    job.wait_for(lambda: len(status(job.out).members) == 1, "the winner's generation")
    mount.unlink()
    seen = len(job.steps)

    def only_the_winner_trains():
        return [step.node for step in job.steps[seen:][-30:]] == [a.name] * 30

    job.wait_for(only_the_winner_trains, "the loser to stand back")
    a.kill()
    b.host.mend()
    b.signal_agent(signal.SIGTERM)
    b.wait(PATIENCE_S)

    before = len(job.printed(b))
    b.start()
    job.wait_for_steps(world=1)
    resumed_at = job.printed(b)[before] - 1
    assert resumed_at >= together, job.output()
    job.end_undisturbed(world=1, redone=None)


def test_survivors_load_the_later_snapshot_of_a_donor_that_died(make_job, network, shared_bucket):
    job = make_job(nodes="1:3", out=f"{shared_bucket.url}/run", snapshot_every=20, eval_every=0)
    dies = job.fault("kill-node", "catching up")
    a, b, c = start_in_a_bucket(job, network, shared_bucket, [dies])
    job.pace(0.5, a, b)
    job.pace(0, c)
    shared_bucket.down_for = {"a", "b"}
    partition([a.host, b.host], [c.host])
    job.wait_for(lambda: job.saved() > job.reached(a, b) + 200, "a snapshot far ahead")
    job.pace(0.5, c)

    job.arm(dies)
    for node in (a, b, c):
        node.host.mend()
    c.wait(PATIENCE_S)
    last = job.newest()
    shared_bucket.down_for = set()

    job.wait_for(
        lambda: job.newest() != last or job.reached(a, b) > last.step, "the survivors to go on"
    )
    assert job.saved() >= last.step, job.output()
    job.wait_for(lambda: job.reached(a, b) > last.step, "a step beyond the snapshot")
    assert last.step not in job.printed(a, b), "they trained those steps again"
    job.pace(0.1, a, b)
    job.end_undisturbed(world=2, redone=None)


def test_a_late_step_on_a_newcomers_own_disk_wins_over_an_early_resume(make_job):
    job = make_job(snapshot_every=5, storage_timeout=1, eval_every=0)
    mount = job.folder / "mount"
    (first,) = job.start(1, env={"BROKEN": str(mount)})
    job.wait_for(job.saved, "an early snapshot")
    mount.write_text("read-only")
    job.pace(0, first)
    job.wait_for(lambda: job.reached(first) > job.saved() + 200, "steps during the outage")
    first.signal_agent(signal.SIGTERM)
    first.wait(PATIENCE_S)
    late = job.rescued(first)
    assert late >= job.reached(first), job.output()

    mount.unlink()
    other = job.add(env={"PACE": "0.5"})
    job.wait_for_steps(world=1)
    first.start()
    job.wait_for(lambda: not job.rescued(first) or job.saved() >= late, "the copy's fate")
    assert job.saved() >= late, job.output()
    job.pace(0.1, other)
    job.end_undisturbed(world=2, redone=None)
    assert job.printed(first, other).count(late - 1) == 1, "they trained those steps again"

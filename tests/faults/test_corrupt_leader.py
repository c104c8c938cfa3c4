"""The leader's memory goes bad. Its weights reach neither a snapshot nor a healthy node."""

import re

import numpy as np

from tests.jobs import PATIENCE_S, status


def finish_on_three_nodes(make_job, do, at, step):
    job = make_job(nodes=3, steps=8)
    fault = job.fault(do, at, rank=0, step=step)
    job.arm(fault)
    nodes = [job.add(faults=[fault]) for _ in range(3)]
    codes = [node.wait(PATIENCE_S) for node in nodes]
    assert f"injected {do}" in job.output()
    return job, codes


def test_a_weight_that_turns_nan_on_the_leader_is_no_divergence(make_job):
    job, codes = finish_on_three_nodes(make_job, "poison", "step", step=4)
    for snapshot in job.run.snapshots.committed():
        broken = [name for name, a in snapshot.tensors("weights") if not np.isfinite(a).all()]
        assert broken == [], job.output()
    final = status(job.out)
    assert (codes, final.state, final.snapshot_step) == ([0, 0, 0], "finished", 8), job.output()
    job.assert_undisturbed()  # so no batch was skipped for it


def test_replicas_are_compared_before_the_last_snapshot(make_job):
    job, codes = finish_on_three_nodes(make_job, "flip", "update", step=8)
    assert (codes, status(job.out).state) == ([0, 0, 0], "finished"), job.output()
    job.assert_undisturbed(redone=None)


def test_two_replicas_that_differ_go_back_to_the_last_snapshot_and_pin_it(make_job):
    job = make_job(snapshot_every=10)
    flip = job.fault("flip", "step", rank=0)
    job.start(2, faults=[flip])
    sound = job.wait_for(job.saved, "a snapshot")
    job.trigger(flip)
    injected = job.wait_for(lambda: re.search(r"flip at step (\d+)", job.output()), "its line")
    flipped = int(injected[1])
    job.wait_for(lambda: job.saved() >= flipped + 10, "snapshots beyond the flip")
    job.end_undisturbed(world=2, redone=None)

    pinned = job.run.snapshots.committed(job.run.snapshots.pinned())
    assert any(sound <= snapshot.name.step < flipped for snapshot in pinned), job.output()

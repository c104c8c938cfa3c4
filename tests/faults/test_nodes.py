"""Nodes come and go. Each job must end with the weights of an undisturbed one."""

import signal

import pytest

from tests.jobs import PATIENCE_S, Job, status
from tests.training_fixtures import free_port


def start_two(job, network=None):
    for _ in range(2):
        job.add(network.add_host() if network else None)
    job.wait_for_steps(world=2)
    return job


def end_undisturbed(job, world, redone=0):
    job.wait_for_steps(world)
    job.stop()
    job.assert_undisturbed(redone)


def test_a_node_joins_and_either_node_is_killed(make_job, backend):
    job = make_job(backend)
    job.add()
    job.wait_for_steps(world=1)
    for rank in (1, 0):
        job.add()
        job.wait_for_steps(world=2)
        job.node_of_rank(rank).kill()
        job.wait_for_steps(world=1)
    job.stop()
    job.assert_undisturbed()
    assert "in place of worker 0" in job.output()


def test_a_worker_is_killed(make_job, backend):
    job = start_two(make_job(backend, restarts=1))
    job.node_of_rank(0).kill_worker()
    end_undisturbed(job, world=2)
    assert "worker 0" in job.causes()


def test_an_agent_is_killed_and_its_worker_leaves(make_job, backend):
    job = start_two(make_job(backend))
    victim = job.node_of_rank(0)
    victim.kill_agent()
    job.wait_for(lambda: not victim.workers(), "the orphan to leave")
    end_undisturbed(job, world=1)
    assert "the agent of worker 0" in job.causes()


def test_a_lone_worker_saves_when_its_agent_is_killed(make_job):
    job = make_job()
    node = job.add()
    job.wait_for_steps(world=1)
    node.kill_agent()
    job.wait_for(lambda: not node.workers(), "the orphan to leave")
    job.catch_up()
    assert status(job.out).snapshot_step >= job.steps[-1].step
    job.assert_undisturbed()


@pytest.mark.parametrize(
    ("backend", "number"),
    [
        ("etcd", signal.SIGTERM),
        ("etcd3", signal.SIGUSR1),
        *(
            pytest.param("etcd3", number, marks=pytest.mark.slow)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        ),
    ],
)
def test_a_signal_on_one_node_stops_all_at_one_step(make_job, backend, number):
    job = start_two(make_job(backend))
    signalled = status(job.out).generation
    victim = job.node_of_rank(1)
    victim.signal_agent(number)
    assert victim.wait(PATIENCE_S) != 0
    end = job.run.generations[signalled].end()
    assert end["outcome"] == "signalled"
    end_undisturbed(job, world=1)
    assert job.events("start")[-1]["step"] == end["step"]


def test_rank_0_freezes_and_comes_back(make_job, backend):
    job = start_two(make_job(backend))
    frozen = status(job.out).generation
    victim = job.node_of_rank(0)
    victim.freeze()
    job.wait_for_steps(world=1)
    victim.thaw()
    # It may wake with a step in hand, and print it once more.
    end_undisturbed(job, world=2, redone=1)
    saved_late = [e for e in job.events("snapshot") if e["generation"] == frozen]
    assert [e["time"] < job.events("start")[-2]["time"] for e in saved_late] == [True]


def test_a_cable_is_pulled(make_job, backend, network):
    job = start_two(make_job(backend), network)
    victim = job.node_of_rank(1)
    victim.host.cut()
    job.wait_for_steps(world=1)
    victim.kill()
    end_undisturbed(job, world=1)
    assert "silent" in job.causes()


def test_every_node_is_killed_at_once(make_job):
    job = start_two(make_job(snapshot_every=10))
    job.wait_for(lambda: status(job.out).snapshot_step, "a snapshot")
    for act in ("freeze", "kill"):
        for node in job.nodes:
            getattr(node, act)()
    saved = status(job.out).snapshot_step
    job.add()
    end_undisturbed(job, world=1, redone=None)
    assert job.events("start")[-1]["step"] == saved


@pytest.mark.parametrize("step", [10, 20], ids=["regular", "final"])
def test_rank_0_is_killed_during_a_snapshot(make_job, step):
    job = make_job(steps=20, snapshot_every=10 if step == 10 else "1h", nodes="1:2")
    fault = {"do": "kill-node", "at": "snapshot", "step": step, "once": str(job.folder / "once")}
    for _ in range(2):
        job.add(faults=[fault])
    codes = sorted(node.wait(PATIENCE_S) for node in job.nodes)
    assert codes == [-signal.SIGKILL, 0], job.output()
    assert status(job.out).state == "finished"
    job.assert_undisturbed()
    assert all(job.run.snapshots.open(name) for name in job.run.snapshots.names()[:1])


def test_rank_0_is_killed_between_the_end_and_the_last_barrier(make_job):
    job = make_job(steps=3, nodes=2)
    for _ in range(2):
        job.add(faults=[{"do": "kill-node", "at": "last barrier"}])
    assert sorted(node.wait(PATIENCE_S) for node in job.nodes) == [-signal.SIGKILL, 0], job.output()
    assert (status(job.out).state, status(job.out).generation) == ("finished", 1)


def test_the_c10d_backend_restarts_from_the_rescue(tmp_path, story_data):
    with Job(tmp_path, story_data, "c10d", f"127.0.0.1:{free_port()}", restarts=1, nodes=1) as job:
        job.add(workers=2)
        job.wait_for_steps(world=2)
        job.nodes[0].kill_worker(0)
        end_undisturbed(job, world=2)
        assert status(job.out).generation == 2

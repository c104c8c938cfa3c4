"""Storage, logs and hardware that are alive but unwell."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from elastic_gpt.run.events import history
from elastic_gpt.run.folder import Run
from tests.jobs import HOOKED, PATIENCE_S, Job, logged, pids, status, train
from tests.training_fixtures import InProcess, flags, small

slow = pytest.mark.slow


def start_with_own_mounts(job, count):
    """Returns the nodes by rank, and the file that breaks the leader's storage."""
    for number in range(count):
        job.add(env={"BROKEN": str(job.folder / f"node{number} is broken")})
    job.wait_for_steps(count)
    nodes = job.by_rank()
    return nodes, job.folder / f"{nodes[0].name} is broken"


@pytest.mark.parametrize("backend", ["etcd3", pytest.param("etcd", marks=slow)])
def test_the_leaders_mount_turns_read_only_and_a_node_joins(make_job, backend):
    job = make_job(backend, nodes="1:3")
    (broken, healthy), mount = start_with_own_mounts(job, 2)
    mount.write_text("read-only")
    job.wait_for(lambda: job.leader() is healthy, "another leader")
    assert "cannot write to the run, so node" in healthy.output()
    job.add()
    if backend == "etcd":  # where a join restarts all, and the broken node fails its checks
        assert broken.wait(PATIENCE_S) != 0
        assert "Read-only file system" in broken.output()
    job.end_undisturbed(world=3 if backend == "etcd3" else 2)


def test_the_leaders_storage_hangs_and_a_stand_by_saves(make_job):
    job = make_job(nodes="1:3")
    (hanging, stand_by, third), mount = start_with_own_mounts(job, 3)
    mount.write_text("hang")
    third.kill()
    job.wait_for_steps(world=2)
    for node in (hanging, stand_by):
        node.freeze()  # so that neither can go on without the other
    for node in (hanging, stand_by):
        node.workers()[0].send_signal(signal.SIGTERM)
    for node in (hanging, stand_by):
        node.thaw()
    for node in (hanging, stand_by):
        node.wait(PATIENCE_S)
    job.catch_up()
    assert "saved step" in stand_by.output() and "SIGKILL" not in hanging.output()
    assert status(job.out).snapshot_step == job.steps[-1].step
    job.assert_undisturbed(redone=None)


@slow
def test_regular_snapshots_move_to_a_worker_whose_storage_answers(make_job):
    job = make_job(snapshot_every=10)
    (_, healthy), mount = start_with_own_mounts(job, 2)
    mount.write_text("hang")
    job.wait_for(lambda: "saved step" in healthy.output(), "a snapshot by the other node")
    job.end_undisturbed(world=2)


@slow
def test_a_restart_with_slow_storage_goes_through_the_nodes_own_disk(make_job):
    job = make_job("etcd")
    slow_snapshot = {"do": "hang", "at": "snapshot", "seconds": 40}
    (first,) = job.start(1, faults=[slow_snapshot])
    newcomer = job.add(faults=[slow_snapshot])
    job.wait_for_steps(world=2)
    assert "from a copy on a node's own disk" in job.output()
    newcomer.kill()
    job.end_undisturbed(world=1)
    assert "steps are lost" not in first.output()


@pytest.mark.parametrize("then", ["resume", "upgrade", "lose the run"])
def test_a_last_snapshot_that_cannot_be_written_stays_on_the_nodes_disk(story_data, tmp_path, then):
    options, out = small(steps=5, exact=True, storage_timeout=0), tmp_path / "run"
    env = {"XDG_STATE_HOME": str(tmp_path / "state"), "BROKEN": str(tmp_path / "broken")}
    breaks = [{"do": "break", "at": "step", "step": 5}]
    output = train(story_data, out, options, faults=breaks, env=env, code=1)
    assert "step 5 could not be written" in output and "from where this node resumes" in output
    (tmp_path / "broken").unlink()
    (copy,) = (tmp_path / "state" / "elastic-gpt" / "rescued").iterdir()
    if then == "upgrade":  # from 0.1, which kept bare snapshots in the cache
        env["ELASTIC_GPT_CACHE"] = str(tmp_path / "cache")
        shutil.move(copy / "snapshots", tmp_path / "cache" / "rescued" / copy.name)
        shutil.rmtree(copy)
    elif then == "lose the run":
        shutil.rmtree(out)
        shutil.move(copy, out)
    output = train(story_data, out, options, env=env)
    assert not logged(output) and "resuming at step 5" in output
    reference = InProcess(story_data, options)
    reference.train_to(5)
    assert (status(out).state, status(out).weights_sha256) == (
        "finished",
        reference.weights_sha256(),
    )
    assert list((tmp_path / "state" / "elastic-gpt" / "rescued").iterdir()) == []


@pytest.mark.parametrize(
    "log", ["stopped", pytest.param("dead", marks=slow), pytest.param("full", marks=slow)]
)
def test_a_log_that_fails_stops_nothing(make_job, etcd, log):
    job = make_job(sample_tokens=0)
    torchrun = [sys.executable, "-m", "torch.distributed.run", *job._launch]
    script = [HOOKED, f"--data={job.data}", f"--out={job.out}", *flags(job.options)]
    env = {**os.environ, "PACE": "0.02", "OMP_NUM_THREADS": "1", "LOG_BYTES": "200"}
    reader, writer = os.pipe()
    if log == "full":
        os.dup2(os.open("/dev/full", os.O_WRONLY), writer)
    elif log == "dead":
        os.close(reader)
    else:  # a reader that has stopped, with its pipe full
        os.set_blocking(writer, False)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(writer, b"\n")
        os.set_blocking(writer, True)
    command = [*torchrun, "--local-addr=127.0.0.1", *script]
    with subprocess.Popen(command, stdout=writer, stderr=writer, env=env) as sick:
        try:

            def trains_on(workers):
                if not job.run.read_description():
                    return False
                now = status(job.out)
                return now.world_size == workers and now.dropped_lines > 0 and now.tokens_per_s

            job.wait_for(lambda: trains_on(1), "steps, with their lines dropped")
            peer = job.add()
            job.wait_for(lambda: trains_on(2), "the peer to join")
            peer.kill()
            job.wait_for(lambda: trains_on(1), "the node to go on")
            job.stop()
            assert sick.wait(PATIENCE_S) == 0
        finally:
            sick.terminate()
            os.close(writer)
    job.assert_undisturbed()


def test_replicas_in_unlike_precisions_keep_the_same_bits_and_a_nan_is_healed(make_job):
    job = make_job(exact=False, optimizer__name="muon", snapshot_every=2)
    flip = job.fault("poison", "step", rank=1)
    for precision in ("fp32", "bf16"):
        job.add(faults=[flip], precision=precision, env={"FORCE_BF16": "1"})
    job.wait_for_steps(world=2, count=12)
    nodes = job.by_rank()
    before = list(map(pids, nodes))
    assert "differed" not in job.output()
    job.trigger(flip)
    job.wait_for_steps(world=2, count=12)
    assert list(map(pids, nodes)) == before
    job.stop()
    (healed,) = job.events("heal")
    assert re.search(rf"the state on node {nodes[1].name}-\w+ differed", job.output())
    assert healed in history(Run(job.out).folder)


@slow
def test_a_leader_in_a_bucket_makes_few_requests(story_data, tmp_path, etcd, s3):
    with Job(tmp_path, story_data, "etcd3", etcd.endpoint) as job:
        job.out, job.run = f"{s3}/run", Run(f"{s3}/run")
        job.add()
        job.wait_for_steps(world=1)
        log = tmp_path / "s3.log"
        began, seen = job.steps[-1].time, len(log.read_text())
        job.wait_for(lambda: job.steps[-1].time > began + 40, "40 s of steps")
        requests = re.findall(r"(?:GET|PUT|HEAD|POST) (\S+)", log.read_text()[seen:])
        for_heartbeats = [path for path in requests if "generations" in path]
        assert len(for_heartbeats) <= 6 * 3 + 3, requests  # three a beat, and a look each minute
        assert all("00000" in path for path in for_heartbeats)  # none lists every generation
        job.end_undisturbed(world=1)

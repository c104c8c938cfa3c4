"""torch's `c10d` and `etcd-v2` backends keep a pickle in a store that others can write to."""

import os
import pickle
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import psutil
import pytest
from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

from elastic_gpt.launch.plan import Cluster, LaunchPlan
from elastic_gpt.rendezvous.torch_backends import open_backend


class MakesAFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def plant(port, value):
    backend = C10dRendezvousBackend(
        TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30)), "job"
    )
    while not backend.set_state(pickle.dumps(value), (backend.get_state() or [None] * 2)[1])[2]:
        pass
    return backend


@pytest.fixture
def store():
    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def worker(store):
    flags = {"rdzv_endpoint": f"127.0.0.1:{store.port}", "rdzv_id": "job", "rdzv_conf": ""}
    arguments = SimpleNamespace(**flags, local_addr="here")
    return open_backend(
        SimpleNamespace(backend="c10d", arguments=arguments, process=psutil.Process())
    )


def test_a_worker_reads_and_edits_the_agents_state(store, worker):
    state, node = _RendezvousState(), _NodeDesc("there", 1, 0)
    state.complete, state.deadline = True, datetime.now(UTC)
    state.participants, state.last_heartbeats = {node: 0}, {node: state.deadline}
    backend = plant(store.port, state)
    assert not worker.has_waiting_node()
    worker.announce_waiting()
    assert worker.has_waiting_node()
    after = pickle.loads(backend.get_state()[0])
    assert (after.participants, after.deadline) == (state.participants, state.deadline)


def test_a_worker_runs_nothing_from_the_store(store, worker, tmp_path):
    plant(store.port, MakesAFolder(tmp_path / "ran"))
    for ask in (worker.has_waiting_node, worker.announce_waiting, worker._agents_store):
        with pytest.raises(pickle.UnpicklingError, match="mkdir"):
            ask()
    assert not (tmp_path / "ran").exists()


def test_nor_does_the_agent_of_a_single_node(commands, tmp_path):
    (tmp_path / "idle.py").write_text("import time; print('idle', flush=True); time.sleep(600)")
    agent = commands.start(*LaunchPlan(Cluster(), "job", 1, "127.0.0.1").command("idle", []))
    commands.wait_for(lambda: "idle" in agent.output(), "the worker")
    own = psutil.Process(agent.pid).net_connections()
    for port in {c.laddr.port for c in own if c.status == psutil.CONN_LISTEN}:
        with suppress(DistError, RendezvousError):  # the agent may have ended by now
            plant(port, MakesAFolder(tmp_path / "ran"))
    assert agent.wait(240) != 0
    assert not (tmp_path / "ran").exists() and "mkdir" in agent.output()

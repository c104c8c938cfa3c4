"""A torch that has changed torchrun's private parts is refused, with the part named."""

import signal
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.utils import store

from elastic_gpt.deadlines import KILL_AFTER_S
from elastic_gpt.errors import UserError
from elastic_gpt.rendezvous.compatibility import check_torchrun


@pytest.mark.parametrize("backend", ["etcd3", "etcd", "etcd-v2", "c10d"])
def test_the_installed_torch_passes(backend):
    assert check_torchrun(backend) is None


def waits_for_a_new_key(agent, store, node, nodes, spec):
    return store.get(f"torchelastic/ranks/{node}")


def gives_other_ranks(agent, store, node, nodes, spec):
    return [api.Worker(0, global_rank=node, world_size=nodes)]


@pytest.mark.parametrize(
    ("backend", "owner", "name", "value", "what"),
    [
        ("etcd3", api.SimpleElasticAgent, "_assign_worker_ranks", waits_for_a_new_key, "ranks"),
        ("etcd3", api.SimpleElasticAgent, "_assign_worker_ranks", gives_other_ranks, "ranks"),
        ("etcd3", api, "_TERMINAL_STATE_SYNC_ID", "torchelastic/exit", "ends a job"),
        ("etcd3", store, "_NUM_MEMBERS", "/count", "ends a job"),
        ("etcd-v2", dynamic_rendezvous, "_NodeDesc", lambda address: None, "waiting node"),
    ],
)
def test_a_change_is_named(monkeypatch, backend, owner, name, value, what):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(UserError, match=rf"has changed how torchrun .*{what} .*; install torch"):
        check_torchrun(backend)
    check_torchrun("c10d")  # which does not need that part


def test_the_installed_agent_restarts_with_the_grace_that_we_expect(monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")
    agent, waits = object.__new__(LocalElasticAgent), []
    agent._shutdown_timeout, agent._worker_watchdog, agent._health_check_server = 300, None, None
    agent._pcontext = SimpleNamespace(close=lambda sent, timeout=30: waits.append((sent, timeout)))
    agent._stop_workers(None)
    grace_s = 300 if torch.__version__ >= "2.16" else KILL_AFTER_S
    assert waits == [(signal.SIGTERM, grace_s)]

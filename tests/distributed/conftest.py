"""Workers with real links and membership, as threads that have no model."""

import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

from elastic_gpt.distributed.agents import Agent
from elastic_gpt.distributed.membership import Membership
from elastic_gpt.distributed.messages import Status
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.stall_timer import StallTimer
from elastic_gpt.distributed.worker_env import WorkerEnv
from elastic_gpt.rendezvous.mailbox import NodeEntry


class ListingAgent(Agent):
    lists_live_nodes = True

    def __init__(self, env, listed):
        super().__init__(env)
        self._listed = listed
        listed[env.node] = NodeEntry(
            env.node, "127.0.0.1", {self.contact.worker: self.contact.port}
        )

    def directory(self):
        return replace(super().directory(), max_nodes=9, nodes=tuple(self._listed.copy().values()))


class ThreadWorker:
    def __init__(self, name, listed, timeout_s, secret):
        self.name, self._listed = name, listed
        self.agent = ListingAgent(WorkerEnv("job", name), listed)
        self.peers = Peers(self.agent, Status(self.agent.contact, name, name), timeout_s)
        if secret:
            self.peers.use_secret(secret)
        self.timer = StallTimer(60)
        self.membership = Membership(self.peers, self.agent, self.timer, False, 60)
        self.thread = threading.Thread(target=self.peers.run, daemon=True)
        self.thread.start()

    def die(self):
        self._listed.pop(self.name, None)
        self.peers.close()
        self.thread.join()
        self.membership.abort("it died")

    def freeze(self):
        """Its links stay open, and say nothing. Returns the function that thaws it."""
        self.peers.changed.acquire()
        return self.peers.changed.release


@pytest.fixture
def make_worker(impatient_gloo):
    listed = {}

    def make(name, timeout_s=60, secret=b"the run's"):
        worker = ThreadWorker(name, listed, timeout_s, secret)
        stack.callback(worker.die)
        return worker

    make.listed = listed
    with ExitStack() as stack:
        yield make

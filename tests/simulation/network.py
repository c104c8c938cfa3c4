"""What stands in for the peer links and for gloo. All that is decided on them is the real thing."""

import json
from types import SimpleNamespace

from elastic_gpt.distributed.links import Peer
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.world import World
from tests.simulation.scheduler import Condition, Event, Scheduler, monotonic, sleep


class Network:
    def __init__(self):
        self.links, self.tables = [], {}
        self.changed = Condition()
        self._met = set()

    def carries(self, one, other):
        return not one.is_frozen and one.machine.side == other.machine.side

    def has_introduced(self, one, other):
        if one.job == other.job and (other in one.agent.listed or one in other.agent.listed):
            self._met |= {(one, other), (other, one)}
        return (one, other) in self._met

    def stir(self, but=None):
        """Something has changed, of which each worker hears a moment later."""
        rng = Scheduler.current.rng
        for links in self.links:
            if links.process.is_alive and links is not but:
                links.bell.set(rng.uniform(0.001, 0.03))
        if but is None:
            self.changed.notify_all()


class Links:
    def __init__(self, *_):
        self.process, self.peers, self.refused = Scheduler.current.process, {}, set()
        self.bell, self.sent = Event(), None
        self.wake, self.forget = self.bell.set, self.peers.pop
        self.process.network.links.append(self)

    def all_have_answered(self, workers):
        return True


class SimulatedPeers(Peers):
    """It wakes for news alone, where the real thread also trades heartbeats."""

    def run(self):
        links, heard = self._links, set()
        process, network = links.process, links.process.network
        while True:
            links.bell.clear()
            now = monotonic()
            for worker in heard & links.peers.keys():
                links.peers[worker].heard_at = now
            heard = set()
            for other in network.links:
                theirs = other.process
                if other is links or not other.sent or not network.has_introduced(process, theirs):
                    continue
                known = links.peers.get(worker := other.sent.worker)
                if theirs.is_alive and network.carries(theirs, process):
                    links.peers[worker] = Peer(other.sent, now)
                    heard.add(worker)
                elif known and not theirs.is_alive and theirs.machine.side == process.machine.side:
                    known.status, known.closed = other.sent, True
            self._judge(now)
            if links.sent is not self.me:
                links.sent = self._sent = self.me
                network.stir(but=links)
                self.changed.notify_all()
            is_fading = self.view.peers.keys() - heard
            links.bell.wait(
                0.3 if is_fading else 20 if self.view.dead or self.view.silent else None
            )

    def wait_for_news(self, seen, timeout_s=None):
        super().wait_for_news(seen, 0.5)


class SimulatedWorld(World):
    @classmethod
    def connect(cls, group, rank, size, *_):
        sleep(0.02)
        world, process = cls(rank, size), Scheduler.current.process
        world._process, world._count = process, 0
        world._table = process.network.tables.setdefault(group.id, {})
        return world

    def abort(self, cause):
        self._lost = self._lost or cause
        if self.size > 1:
            self._process.network.changed.notify_all()

    def close(self):
        self.abort("the world is closed")

    def all_gather_json(self, value):
        self.check()
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        self._count += 1
        self._post((self._count, self.rank), json.dumps(value))
        return [*map(json.loads, self._await([(self._count, r) for r in range(self.size)]))]

    def all_gather(self, row):
        return self.all_gather_json([float(number) for number in row])

    def broadcast(self, tensor, source=0):
        return tensor.copy_(tensor.new_tensor(self.broadcast_json(tensor.tolist(), source)))

    def start_send(self, tensor, rank, tag):
        self._post((self._count, rank, tag), tensor.clone())
        return self.check

    def start_receive(self, tensor, rank, tag):
        return lambda: tensor.copy_(*self._await([(self._count, self.rank, tag)]))

    def _post(self, key, value):
        self._table[key] = SimpleNamespace(sender=self._process, value=value)
        self._process.network.changed.notify_all(Scheduler.current.rng.uniform(0.001, 0.02))

    def _await(self, keys):
        network, table = self._process.network, self._table

        def has_arrived(key):
            return key in table and network.carries(table[key].sender, self._process)

        network.changed.wait_for(lambda: self._lost or all(map(has_arrived, keys)))
        self.check()
        return [table[key].value for key in keys]

"""A bucket that each machine reaches by a link of its own, and the machines' disks."""

from elastic_gpt.storage.claims import create_with_tickets
from elastic_gpt.storage.store import STALL_S, Stalled, Store
from tests.simulation.scheduler import Scheduler, sleep


class Memory(Store):
    """`on_change` sees each file's path and data just after it is written, or None once deleted."""

    def __init__(self, on_change):
        self.files, self._on_change = {}, on_change
        self._folders = {}  # each one's names, with how many files are in or below them

    def names(self, path, start):
        return list(self._folders.get(path, ()))

    def read(self, path, start=None, end=None):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def write(self, path, pieces, durable=True):
        if path not in self.files:
            self._count(path, 1)
        self.files[path] = b"".join(pieces)
        self._on_change(path, self.files[path])

    def create(self, path, data):
        if path not in self.files:
            Memory.write(self, path, [data])

    def delete(self, path):
        for name in list(self._folders.get(path, ())):
            Memory.delete(self, f"{path}/{name}")
        if self.files.pop(path, None) is not None:
            self._count(path, -1)
            self._on_change(path, None)

    def _count(self, path, change):
        while path:
            path, _, name = path.rpartition("/")
            names = self._folders.setdefault(path, {})
            names[name] = names.get(name, 0) + change
            if not names[name]:
                del names[name]

    size = download = upload = None


class Bucket(Memory):
    """A request takes time, and meets whatever is wrong with its machine's `storage`."""

    def __init__(self, on_change, has_conditional_writes, load_s):
        super().__init__(on_change)
        self._has_conditional_writes, self._load_s = has_conditional_writes, load_s

    def names(self, path, start):
        return self._request(lambda: Memory.names(self, path, start))

    def read(self, path, start=None, end=None):
        if path.endswith(".safetensors") and Scheduler.current.process:
            sleep(self._load_s / 2)
        return self._request(lambda: Memory.read(self, path))

    def write(self, path, pieces, durable=True):
        data = b"".join(pieces)
        self._request(lambda: Memory.write(self, path, [data]), is_write=True)

    def create(self, path, data):
        if not self._has_conditional_writes:
            return create_with_tickets(self, path, data)
        return self._request(lambda: Memory.create(self, path, data), is_write=True)

    def delete(self, path):
        self._request(lambda: Memory.delete(self, path), is_write=True)

    def _request(self, action, is_write=False):
        scheduler = Scheduler.current
        if scheduler.process is None:
            return action()
        rng, machine = scheduler.rng, scheduler.process.machine
        sleep(rng.uniform(0.002, 0.03))
        if machine.storage == "cut":
            sleep(STALL_S)
            raise Stalled("the link to the store moved nothing")
        if is_write and machine.storage == "slow" and rng.random() < 0.3:
            scheduler.at(delay_s := rng.uniform(1, 40), action)  # it lands even if its writer dies
            return sleep(1.1 * delay_s)
        if is_write and machine.storage == "failing" and rng.random() < 0.8:
            if rng.random() < 0.2:  # only the answer is lost
                action()
            raise OSError("503 Slow Down")
        return action()

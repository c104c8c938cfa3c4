"""Processes, threads and clocks in simulated time. One seed decides all that happens.

A thread runs until it waits. The stand-ins for `time`, `threading` and the rest are at the end.
"""

import concurrent.futures
import heapq
import itertools
import random
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    """Its clocks have an origin and a rate of their own."""

    def __init__(self, name, rng):
        self.name, self.is_alive, self.is_frozen, self.held_up = name, True, False, []
        self.origin, self.rate = rng.uniform(1e3, 1e6), rng.uniform(0.97, 1.03)
        self.wall = 1.8e9 + rng.uniform(-600, 600)


class Scheduler:
    current = None

    def __init__(self, seed):
        Scheduler.current = self
        self.rng, self.now, self.failure = random.Random(seed), 0.0, None
        self._queue, self._order, self._threads, self._main = (
            [],
            itertools.count(),
            [],
            getcurrent(),
        )
        self._is_over = False

    @property
    def process(self):
        """None outside all processes, where nothing takes time."""
        return getattr(getcurrent(), "process", None)

    def spawn(self, process, work):
        def run():
            try:
                work()
            except Exception as error:
                self.fail(error)

        thread = greenlet(run, self._main)
        thread.process, thread.turn = process, 0
        self._threads.append(thread)
        self.wake(thread)

    def at(self, delay_s, action):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), action, None))

    def wake(self, thread, delay_s=0.0):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), thread, thread.turn))

    def wait(self, timeout_s=None):
        """Until this thread is woken, or the time is up."""
        if self._is_over:
            raise GreenletExit
        thread = getcurrent()
        if timeout_s is not None:
            self.wake(thread, max(timeout_s, 1e-6) / thread.process.rate)
        self._main.switch()

    def thaw(self, process):
        process.is_frozen = False
        self.rng.shuffle(process.held_up)
        while process.held_up:
            self.wake(process.held_up.pop())

    def fail(self, error):
        self.failure = self.failure or error

    def run(self, seconds, until=lambda: False):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end and not self.failure and not until():
            self.now, _, thread, turn = heapq.heappop(queue)
            if turn is None:
                thread()
            elif turn == thread.turn and thread.process.is_alive:
                if thread.process.is_frozen:
                    thread.process.held_up.append(thread)
                else:
                    thread.turn += 1
                    thread.switch()
        if self.failure:
            raise self.failure
        if not until():
            self.now = end

    def close(self):
        self._is_over = True
        for thread in self._threads:
            thread.throw()


def monotonic():
    scheduler = Scheduler.current
    process = scheduler.process
    return process.origin + scheduler.now * process.rate if process else scheduler.now


def wall_time():
    process = Scheduler.current.process
    return (process.wall if process else 1.8e9) + Scheduler.current.now


def sleep(seconds):
    Scheduler.current.wait(seconds)


class Condition:
    """Threads change only where they wait, so its lock has nothing to do."""

    def __init__(self):
        self._waiting = []

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def notify_all(self, delay_s=0.0):
        for thread in self._waiting:
            Scheduler.current.wake(thread, delay_s)

    def wait_for(self, predicate, timeout=None):
        deadline = None if timeout is None else monotonic() + timeout
        while not (result := predicate()) and (deadline is None or monotonic() < deadline):
            self._waiting.append(getcurrent())
            Scheduler.current.wait(deadline and deadline - monotonic())
            self._waiting.remove(getcurrent())
        return result


class Event(Condition):
    _is_set = False

    def set(self, delay_s=0.0):
        self._is_set = True
        self.notify_all(delay_s)

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return self.wait_for(lambda: self._is_set, timeout)


class Lock(Condition):
    _is_held = False

    def acquire(self, timeout=None):
        if is_free := self.wait_for(lambda: not self._is_held, timeout):
            self._is_held = True
        return is_free

    def release(self, *_):
        self._is_held = False
        self.notify_all()

    def locked(self):
        return self._is_held

    __enter__, __exit__ = acquire, release


class Thread:
    def __init__(self, group=None, target=None, name=None, args=(), daemon=None):
        self._target, self._args, self._ended = target, args, Event()

    def start(self):
        Scheduler.current.spawn(Scheduler.current.process, self._run)

    def join(self, timeout=None):
        self._ended.wait(timeout)

    def _run(self):
        self._target(*self._args)
        self._ended.set()


class Future(concurrent.futures.Future):
    def __init__(self):
        super().__init__()
        self._ended = Event()
        self.add_done_callback(lambda _: self._ended.set())

    def result(self, timeout=None):
        self._ended.wait(timeout)
        return super().result(0)


class ThreadPoolExecutor(Condition):
    """It does each task at once."""

    def __init__(self, *_):
        pass

    def __enter__(self):
        return self

    def submit(self, work, *arguments):
        result = work(*arguments)
        return SimpleNamespace(result=lambda: result)


def _token_hex(size):
    return Scheduler.current.rng.randbytes(size).hex()


STAND_INS = {
    "time": SimpleNamespace(time=wall_time, monotonic=monotonic, sleep=sleep),
    "threading": SimpleNamespace(Thread=Thread, Lock=Lock, Event=Event, Condition=Condition),
    "secrets": SimpleNamespace(token_hex=_token_hex),
    "random": SimpleNamespace(SystemRandom=lambda: Scheduler.current.rng),
    "Future": Future,
    "ThreadPoolExecutor": ThreadPoolExecutor,
}

import contextlib
import itertools
import json
import os
import queue
import random
import secrets
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_gpt.errors import UserError
from elastic_gpt.run import snapshots as module
from elastic_gpt.run.generations import Replaced
from elastic_gpt.run.snapshots import Damaged, Pruned, SnapshotName, Snapshots
from elastic_gpt.storage import Folder, disk
from elastic_gpt.storage.remote import Remote


def tensors(step):
    return [(f"t{n}", np.full((n + 1, 5), step + n, dtype=np.float32)) for n in range(4)]


def write(snapshots, step, generation=1, **keywords):
    name = SnapshotName(generation, step, 0)
    return snapshots.write(name, {"step": step}, tensors(step), tensors(-step), **keywords)


def assert_whole(snapshot):
    step = snapshot.progress["step"]
    np.testing.assert_equal(list(snapshot.tensors("weights")), tensors(step))
    np.testing.assert_equal(list(snapshot.tensors("optimizer")), tensors(-step))


@pytest.fixture
def snapshots(tmp_path):
    return Snapshots(Folder(tmp_path), part_bytes=64)


def test_parts_are_bounded_safetensors_files(snapshots):
    snapshot = write(snapshots, 3)
    assert_whole(snapshot)
    parts = sorted(snapshot.folder.local_path.glob("weights-*"))
    names = [sorted(safetensors.numpy.load_file(part)) for part in parts]
    assert names == [["t0", "t1"], ["t2"], ["t3"]]


def test_newest_means_highest_generation_then_step(snapshots):
    for generation, step in [(1, 900), (10, 5), (2, 1000), (10, 20)]:
        write(snapshots, step, generation)
    assert [s.name.step for s in snapshots.committed()] == [20, 5, 1000, 900]


def test_every_damaged_byte_and_cut_is_caught(snapshots):
    name = write(snapshots, 3).name
    rng = random.Random(0)
    for path in snapshots.open(name).folder.local_path.glob("*.*"):
        good = path.read_bytes()
        visible = [index for index, byte in enumerate(good) if not chr(byte).isspace()]
        for index in rng.sample(visible, 25):
            flipped = good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]
            for bad in (flipped, good[:index]):
                path.write_bytes(bad)
                with pytest.raises(Damaged):
                    snapshots.open(name).verify()
        path.write_bytes(good)
    snapshots.open(name).verify()


def test_a_later_format_is_refused_and_not_taken_for_damage(snapshots, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(module, "FORMAT", module.FORMAT + 1)
        name = write(snapshots, 1).name
    with pytest.raises(UserError, match="upgrade"):
        snapshots.open(name)


def test_a_replaced_writer_commits_nothing(snapshots):
    def replaced():
        raise Replaced

    with pytest.raises(Replaced):
        write(snapshots, 1, before_commit=replaced)
    assert list(snapshots.committed()) == []


def test_pruning_spares_what_is_newer_and_counts_only_good_snapshots(snapshots):
    _, good, bad, cut, own, successor = (write(snapshots, n, 1 + n // 6) for n in range(1, 7))
    cut.folder.delete("manifest.json")
    snapshots.prune(own.name, keep=2, useless=[bad.name])
    assert snapshots.names() == [successor.name, own.name, good.name]


def test_a_write_that_is_pruned_meanwhile_fails_and_leaves_nothing(snapshots):
    def the_other_side_is_faster():
        faster = snapshots.write(SnapshotName(1, 5, 1), {"step": 5}, tensors(5), tensors(-5))
        snapshots.prune(faster.name, keep=3)

    with pytest.raises(Pruned):
        write(snapshots, 5, before_commit=the_other_side_is_faster)
    assert [name.writer for name in snapshots.names()] == [1]


class Turns:
    """Lets threads reach the store one operation at a time, in an order drawn from a seed."""

    def __init__(self, seed, after_each):
        self.rng, self.after_each = random.Random(seed), after_each
        self.asking, self.gates = queue.SimpleQueue(), {}

    def gated(self, operation):
        def call(*arguments):
            if gate := self.gates.get(threading.current_thread()):
                self.asking.put(gate)
                gate.acquire()
            return operation(*arguments)

        return call

    def run(self, *actions):
        def act(action):
            try:
                action()
            finally:
                self.asking.put(None)

        waiting = []
        for action in actions:
            thread = threading.Thread(target=act, args=[action], daemon=True)
            self.gates[thread] = threading.Semaphore(0)
            thread.start()
            waiting.append(self.asking.get())
        while waiting := [gate for gate in waiting if gate]:
            turn = self.rng.randrange(len(waiting))
            for _ in range(self.rng.randint(1, 6)):
                if waiting[turn]:
                    waiting[turn].release()
                    waiting[turn] = self.asking.get()
                    self.after_each()


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32))
def test_a_snapshot_is_whole_or_absent_at_every_moment_of_a_race_with_a_pruner(seed):
    snapshots = Snapshots(Folder(f"memory://{secrets.token_hex()}"), part_bytes=999)
    newer, outcomes = write(snapshots, 9), []

    def look():
        for snapshot in snapshots.committed():
            assert_whole(snapshot)

    def write_slowly():
        with contextlib.suppress(Pruned):
            write(snapshots, 5)
        outcomes.append("written")

    def prune():
        snapshots.prune(newer.name, keep=1)
        outcomes.append("pruned")

    def delete_as_a_bucket_does(store, path):
        for file in turns.gated(store._fs.find)(path):
            with contextlib.suppress(FileNotFoundError):
                turns.gated(store._fs.rm_file)(file)

    def at_once(pool, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

    turns = Turns(seed, look)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("names", "read", "write"):
            patch.setattr(Remote, name, turns.gated(getattr(Remote, name)))
        patch.setattr(Remote, "delete", delete_as_a_bucket_does)
        patch.setattr(Remote, "_call", lambda store, request, size=None: request())
        patch.setattr(ThreadPoolExecutor, "submit", at_once)
        turns.run(write_slowly, prune)
    MemoryFileSystem().rm(str(newer.folder).partition("/g0")[0], recursive=True)
    assert sorted(outcomes) == ["pruned", "written"]


def test_pinned_snapshots_stay_unchanged_and_do_not_count(snapshots):
    first, _, third, fourth, own = (write(snapshots, step) for step in range(1, 6))
    files = first.folder.names()
    for snapshot in (first, own):
        snapshots.pin(snapshot.name, "a milestone")
    snapshots.prune(own.name, keep=2)
    assert snapshots.names() == [own.name, fourth.name, third.name, first.name]
    assert [snapshots.pin_reason(s.name) for s in (first, third)] == ["a milestone", None]
    assert first.folder.names() == files
    snapshots.unpin(first.name)
    snapshots.prune(own.name, keep=2)
    assert snapshots.names() == [own.name, fourth.name, third.name]
    with pytest.raises(Pruned):
        snapshots.pin(first.name, "too late")
    assert snapshots.pin_reason(first.name) is None


def test_pins_add_no_request_to_pruning(monkeypatch):
    def requests_with(pins):
        snapshots = Snapshots(Folder(f"memory://{secrets.token_hex()}"))
        for step in range(pins):
            snapshots.pin(write(snapshots, step).name, "a milestone")
        *_, own = (write(snapshots, step) for step in (100, 101, 102))
        requests, attempt = [], Folder._attempt
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "_attempt", lambda *a: requests.append(a[1]) or attempt(*a))
            snapshots.prune(own.name, keep=2)
        assert len(snapshots.names()) == pins + 2
        return requests

    assert requests_with(20) == requests_with(0)


@settings(max_examples=100)
@given(seed=st.integers(0, 2**32))
def test_a_pin_that_races_with_a_pruner_holds_or_says_that_it_came_too_late(seed):
    snapshots = Snapshots(Folder(f"memory://{secrets.token_hex()}"))
    old, own = write(snapshots, 1), write(snapshots, 2)
    pruned, pinned = threading.Event(), []

    def prune():
        snapshots.prune(own.name, keep=1)
        pruned.set()

    def pin():
        with contextlib.suppress(Pruned):
            snapshots.pin(old.name, "wanted")
            pinned.append(old.name)

    def wait_for_the_pruner(seconds):
        while not turns.gated(pruned.is_set)():
            pass

    turns = Turns(seed, lambda: None)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("names", "read", "write", "delete"):
            patch.setattr(Remote, name, turns.gated(getattr(Remote, name)))
        patch.setattr(Remote, "_call", lambda store, request, size=None: request())
        patch.setattr(module, "time", SimpleNamespace(sleep=wait_for_the_pruner))
        turns.run(pin, prune)
    assert snapshots.names() == [own.name, *pinned]
    if pinned:
        assert_whole(snapshots.open(old.name))


def test_a_copy_without_the_marker_opens_and_a_lost_part_is_damage(snapshots):
    copied, harmed = write(snapshots, 1), write(snapshots, 2)
    copied.folder.delete("begun")
    assert_whole(snapshots.open(copied.name))
    harmed.folder.delete("weights-00001.safetensors")
    with pytest.raises(Damaged, match="is missing"):
        snapshots.open(harmed.name).verify()


def reseal(snapshot, change):
    manifest = json.loads(json.dumps(snapshot.manifest))
    change(manifest)
    snapshot.folder.publish_json("manifest.json", module.seal(manifest))


@pytest.mark.parametrize("file", ["../OTHER/FILE", "/FILE", "a/../FILE", "..", "..\\FILE", "", 3])
def test_a_manifest_names_only_files_of_its_own_folder(snapshots, file):
    other, snapshot = write(snapshots, 1), write(snapshots, 1)
    if isinstance(file, str):
        file = file.replace("OTHER", str(other.name)).replace("FILE", "weights-00000.safetensors")
    reseal(snapshot, lambda manifest: manifest["weights"][0].update(file=file))
    with pytest.raises(Damaged, match="file"):
        snapshots.open(snapshot.name)


@pytest.mark.parametrize("key", ["format", "progress", "weights", "optimizer", "written"])
def test_a_manifest_without_one_of_its_keys_is_damaged(snapshots, key):
    snapshot = write(snapshots, 1)
    reseal(snapshot, lambda manifest: manifest.pop(key))
    with pytest.raises(Damaged, match=key):
        snapshots.open(snapshot.name)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(operation):
    """From that operation on, nothing reaches storage: not even the writer's own cleaning up."""
    count = itertools.count()

    def mortal(function, partly=None):
        def call(*arguments, **keywords):
            number = next(count)
            if number == operation and partly:
                partly(*arguments)
            if number >= operation:
                raise Killed
            return function(*arguments, **keywords)

        return call

    def write_half(file, pieces):
        file.write(bytes(pieces[0])[:9])

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "remove", "rmdir", "mkdir", "fsync"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        patch.setattr(disk, "_write_through", mortal(disk._write_through, write_half))
        for name in ("pipe_file", "rm_file"):
            patch.setattr(MemoryFileSystem, name, mortal(getattr(MemoryFileSystem, name)))
        yield


@pytest.fixture(scope="module")
def no_waiting_for_the_disk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.mark.usefixtures("no_waiting_for_the_disk")
@pytest.mark.parametrize("store", ["disk", "memory"])
@settings(max_examples=3)
@given(earlier=st.integers(1, 3), keep=st.integers(1, 2), part_bytes=st.sampled_from([64, 999]))
def test_a_kill_at_any_storage_operation_leaves_a_whole_snapshot(
    tmp_path_factory, store, earlier, keep, part_bytes
):
    root = tmp_path_factory.mktemp("kills")
    newest_seen = set()
    for operation in itertools.count():
        url = f"{'memory://' * (store == 'memory')}{root}/{operation}"
        snapshots = Snapshots(Folder(url), part_bytes)
        for step in range(1, earlier + 1):
            write(snapshots, step)
        survived = False
        with contextlib.suppress(Killed), killed_at(operation):
            snapshots.prune(write(snapshots, 9).name, keep)
            survived = True

        found = [snapshot for name in snapshots.names() if (snapshot := snapshots.open(name))]
        for snapshot in found:
            assert_whole(snapshot)
        newest_seen.add(found[0].name.step)
        later = write(snapshots, 10, generation=2)
        snapshots.prune(later.name, keep=1)
        assert Folder(url).names() == [str(later.name)]  # the leftovers are gone
        if survived:
            break
    assert newest_seen == {earlier, 9}

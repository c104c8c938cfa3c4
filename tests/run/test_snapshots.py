import contextlib
import itertools
import os
import random

import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_gpt import storage
from elastic_gpt.errors import UserError
from elastic_gpt.run import snapshots as module
from elastic_gpt.run.generations import Replaced
from elastic_gpt.run.snapshots import Damaged, SnapshotName, Snapshots
from elastic_gpt.storage import Folder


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
    for path in snapshots.open(name).folder.local_path.iterdir():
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
    snapshots.prune(own.name, keep=2, damaged=[bad.name])
    assert snapshots.names() == [successor.name, own.name, good.name]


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
        patch.setattr(storage, "_write_through", mortal(storage._write_through, write_half))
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

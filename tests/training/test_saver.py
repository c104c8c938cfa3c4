import errno
import os
import threading

import pytest

from elastic_gpt import storage
from elastic_gpt.errors import StorageError
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import Replaced
from elastic_gpt.training import saver as module
from elastic_gpt.training.saver import Saver
from tests.training_fixtures import InProcess, small


class Rig:
    def __init__(self, data, folder, **changes):
        self.now = 0.0
        self.trainer = InProcess(data, small(steps=99, **changes))
        self.run = Run(str(folder))
        generation = self.run.generations.claim(1, {})
        self.saver = Saver(self.trainer.state, self.run, generation, clock=lambda: self.now)

    def saved(self):
        return [snapshot.name.step for snapshot in self.run.snapshots.committed()]


@pytest.fixture
def disk_full(monkeypatch):
    full = threading.Event()
    full.set()
    fsync = os.fsync

    def failing(descriptor):
        if full.is_set():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(storage, "RETRY_DELAYS_S", (0,))
    return lambda: monkeypatch.setattr(os, "fsync", failing) or full


def test_snapshots_are_taken_by_time_by_default(story_data, tmp_path):
    rig = Rig(story_data, tmp_path)
    rig.now = 299
    assert not rig.saver.is_due(1000)
    rig.now = 300
    assert rig.saver.is_due(1)
    rig.saver.start()
    rig.saver.wait()
    assert not rig.saver.is_due(2)


def test_training_goes_on_while_one_snapshot_is_in_flight(story_data, tmp_path, monkeypatch):
    rig = Rig(story_data, tmp_path, snapshot_every=2)
    gate, write = threading.Event(), rig.run.snapshots.write
    monkeypatch.setattr(rig.run.snapshots, "write", lambda *a: gate.wait(60) and write(*a))
    rig.trainer.train_to(2)
    at_step_2 = rig.trainer.weights_sha256()
    rig.saver.start()
    rig.trainer.train_to(5)
    assert not rig.saver.is_due(6)
    assert rig.saved() == []
    gate.set()
    rig.saver.finish()
    hashes = [snapshot.weights_sha256 for snapshot in rig.run.snapshots.committed()]
    assert hashes == [rig.trainer.weights_sha256(), at_step_2]


def test_a_full_disk_means_a_warning_and_another_try(story_data, tmp_path, disk_full, capsys):
    rig = Rig(story_data, tmp_path)
    full = disk_full()
    rig.trainer.train_to(1)
    rig.saver.start()
    rig.saver.wait()
    assert "No space left" in capsys.readouterr().err
    assert rig.run.snapshots.names() == []
    full.clear()
    assert not rig.saver.is_due(2)
    rig.now += module.RETRY_S
    assert rig.saver.is_due(2)
    rig.saver.start()
    rig.saver.wait()
    assert rig.saved() == [1]


def test_a_final_snapshot_that_cannot_be_written_is_a_failure(story_data, tmp_path, disk_full):
    rig = Rig(story_data, tmp_path, storage_timeout=0)
    disk_full()
    rig.trainer.train_to(1)
    with pytest.raises(StorageError, match="step 1 could not be written"):
        rig.saver.finish()


def test_a_writer_replaced_in_mid_write_publishes_nothing(story_data, tmp_path, monkeypatch):
    rig = Rig(story_data, tmp_path)
    write = rig.run.snapshots.write
    monkeypatch.setattr(
        rig.run.snapshots, "write", lambda *a: rig.run.generations.claim(2, {}) and write(*a)
    )
    rig.trainer.train_to(1)
    with pytest.raises(Replaced):
        rig.saver.rescue()
    assert rig.run.snapshots.names() == []


def test_a_save_too_slow_for_torchrun_gets_a_warning(story_data, tmp_path, monkeypatch, capsys):
    rig = Rig(story_data, tmp_path)
    write = rig.run.snapshots.write
    monkeypatch.setattr(rig.run.snapshots, "write", lambda *a: setattr(rig, "now", 20) or write(*a))
    rig.trainer.train_to(1)
    rig.saver.finish()
    assert "a snapshot takes 20 s" in capsys.readouterr().err

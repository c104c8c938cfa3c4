"""What only a GPU can show. `make gpu-check` runs these."""

import pytest
import torch

from elastic_gpt.run.folder import Run
from elastic_gpt.training.saver import Saver
from tests.jobs import leave_at, logged, status, train
from tests.training_fixtures import InProcess, small

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
OPTIONS = small(steps=12, model__width=64, model__dropout=0.0)


def assert_follows_the_cpu(output, data, options):
    on_cpu = InProcess(data, options | {"device": "cpu", "precision": "fp32", "compile": False})
    expected = [result.loss for result in on_cpu.train_to(12)]
    assert list(logged(output).values()) == pytest.approx(expected, abs=3e-2)


@pytest.mark.parametrize("changes", [{"compile": True}, {"optimizer.name": "muon"}], ids=str)
def test_a_run_moves_from_a_gpu_to_a_cpu(story_data, tmp_path, changes):
    on_gpu = OPTIONS | changes | {"device": "cuda", "precision": "auto", "snapshot_every": 2}
    output = train(story_data, tmp_path, on_gpu, **leave_at(9))
    output += train(story_data, tmp_path, on_gpu | {"device": "cpu", "compile": False})
    assert "--compile does not work" not in output
    assert_follows_the_cpu(output, story_data, on_gpu)


def test_exact_survives_a_restart(story_data, tmp_path):
    options = small(steps=8, exact=True, device="cuda", precision="auto", model__width=64)
    train(story_data, tmp_path / "plain", options)
    train(story_data, tmp_path / "moved", options, **leave_at(4))
    train(story_data, tmp_path / "moved", options, min(2, torch.cuda.device_count()))
    assert status(tmp_path / "moved").weights_sha256 == status(tmp_path / "plain").weights_sha256


def test_a_rescue_does_not_wait_for_a_busy_stream(story_data, tmp_path):
    trainer = InProcess(story_data, OPTIONS | {"device": "cuda"})
    run = Run(str(tmp_path))
    saver = Saver(trainer.state, run, run.generations.claim(1, {}))
    trainer.train_to(2)
    expected = trainer.weights_sha256()
    # An all-reduce with a lost peer: on a stream from torch's pool, with the main one behind it.
    with torch.cuda.stream(stuck := torch.cuda.Stream()):
        torch.cuda._sleep(30 * 10**9)  # cycles
    torch.cuda.current_stream().wait_stream(stuck)
    saver.freeze()
    saver.rescue()
    assert not torch.cuda.current_stream().query()
    assert next(run.snapshots.committed()).weights_sha256 == expected


@two_gpus
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_gpus_follow_the_cpu(story_data, tmp_path, parallel):
    options = OPTIONS | {"device": "cuda", "parallel": parallel, "snapshot_every": 5}
    assert_follows_the_cpu(train(story_data, tmp_path, options, 2), story_data, options)


@two_gpus
def test_a_survivor_saves_although_nccl_has_lost_its_peer(story_data, tmp_path):
    kill = [{"do": "kill", "at": "step", "step": 6, "rank": 0}]
    train(story_data, tmp_path, OPTIONS | {"device": "cuda"}, 2, faults=kill, code=1)
    assert status(tmp_path).snapshot_step == 5

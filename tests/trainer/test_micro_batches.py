"""However a step is divided, a micro-batch fits in memory and is no single sample for BatchNorm."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import elastic_gpt
from elastic_gpt.distributed.world import World
from elastic_gpt.engine.device import Device
from elastic_gpt.engine.parallel.layout import Reducer
from elastic_gpt.engine.schedule import Progress
from elastic_gpt.engine.step import Stepper, StepSettings
from elastic_gpt.trainer.options import ScriptOptions
from tests.trainer.plain import small


def micro_batches(size, batch, speeds, end=None, was_alone=False):
    """Those of all workers, in order."""
    config = ScriptOptions(global_batch=size, batch=batch)
    state = SimpleNamespace(
        workload=SimpleNamespace(least_batch=2, units_per_sample=1, seek=lambda progress: None),
        config=config,
        device=Device(torch.device("cpu")),
        update=SimpleNamespace(),
        progress=Progress.at_start(config),
        largest_even_share=0,
    )
    if was_alone:
        Stepper(state, SimpleNamespace(world=World()), None, StepSettings(batch))
    world = SimpleNamespace(size=len(speeds), shards=1, replicas=SimpleNamespace(size=len(speeds)))
    reducer = SimpleNamespace(world=world, micro_batches=lambda *a: Reducer.micro_batches(None, *a))
    stepper = Stepper(state, reducer, None, StepSettings(batch, speeds=speeds, end=end))
    return [m for share in stepper._shares(state.progress) for m in stepper._micro_batches(share)]


@pytest.mark.parametrize("speeds", [(1,), (1, 1), (1,) * 5, (9, 1), (1, 9), (5, 5, 0.01)], ids=str)
def test_no_division_leaves_a_single_sample(speeds):
    for size, batch, end in itertools.product(range(2, 24), (2, 3, 4, 24), (None, 5)):
        found = micro_batches(size, batch, speeds, end)
        count = end if end and end < size + 2 else size
        assert [*itertools.chain(*found)] == [*range(count)]
        assert all(2 <= len(each) <= max(3, batch) for each in found)
        assert sum(len(each) > batch for each in found) <= count % 2


@pytest.mark.parametrize(("was_alone", "sizes"), [(False, [6, 6, 4]), (True, [12, 4])])
def test_a_fast_worker_takes_micro_batches_as_large_as_have_had_to_fit(was_alone, sizes):
    assert [*map(len, micro_batches(16, 16, (3, 1), was_alone=was_alone))] == sizes


def test_an_odd_batch_trains_in_pairs_and_exact_says_why_it_cannot(tmp_path):
    def train(out, **options):
        trainer = elastic_gpt.Trainer(**small(), out=out, global_batch=7, batch=2, **options)
        return [step.number for step in trainer.steps(2)]

    assert train(tmp_path / "a") == [1, 2]
    with pytest.raises(elastic_gpt.UserError, match="does not leave a single sample"):
        train(tmp_path / "b", exact=True)

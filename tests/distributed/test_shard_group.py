"""The workers of one sharded state go on together or not at all, whenever each hears of a loss."""

import random
import threading
import time

import pytest

from elastic_gpt.distributed.messages import GroupLost
from elastic_gpt.distributed.shard_group import LOOPBACK, ShardGroup
from elastic_gpt.distributed.world import World
from tests.training_fixtures import in_threads

GROUPS = 25


@pytest.mark.parametrize("size", [2, 3])
def test_all_pass_the_same_agreements_wherever_a_group_breaks(size, monkeypatch):
    monkeypatch.setattr("elastic_gpt.distributed.shard_group._STRAGGLER_S", 0.001)

    def work(outer):
        outer.shards = size
        shards, rng, passed = ShardGroup.of_world(outer, LOOPBACK), random.Random(outer.rank), []
        for group in range(GROUPS):
            world, keys = World(), []
            shards.enter(str(group), world.check)
            threading.Timer(rng.uniform(0, 0.03), world.abort, ["a node died"]).start()
            with pytest.raises(GroupLost, match="a node died"):
                while True:
                    world.check()
                    time.sleep(rng.uniform(0, 0.003))
                    keys.append(shards.agree())
            passed.append(keys)
            outer.barrier()
        assert shards.store.num_keys() < 5 * GROUPS
        outer.barrier()
        return passed

    first, *others = in_threads(size, work)
    assert others == [first] * (size - 1)
    assert len({key for keys in first for key in keys}) == sum(map(len, first)) > 0

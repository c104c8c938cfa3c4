"""Ways for the workers to share a step, applied to the model from outside.

A `Layout` says where the tensors lie, and lasts as long as the process. A `Reducer` sums the
gradients over one group, and lasts as long as that group.
"""

from elastic_gpt.config import Config
from elastic_gpt.distributed.shard_group import ShardGroup
from elastic_gpt.model.gpt import GPT
from elastic_gpt.training.device import Device
from elastic_gpt.training.parallel.blocks import adapt_blocks
from elastic_gpt.training.parallel.layout import Layout
from elastic_gpt.training.parallel.replicated import Replicated


def lay_out(model: GPT, config: Config, device: Device, shards: ShardGroup | None = None) -> Layout:
    adapt_blocks(model, config)
    if shards:
        from elastic_gpt.training.parallel.sharded import Sharded  # takes seconds to import

        return Sharded(model, config, device, shards)
    return Replicated(model, config, device)

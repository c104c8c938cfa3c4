"""The dial: a model and its whole recipe from one number, the depth. docs/recipes.md has the rule.

The rule only ever applies to a new run, which stores the values. So it may change.
"""

import math
from collections.abc import Mapping
from typing import Any

from elastic_gpt.config import Config, override, per_node_options
from elastic_gpt.errors import UserError

DEPTHS = range(2, 129, 2)
HEAD_WIDTH = 64
TOKENS_PER_WEIGHT = 20  # of the blocks, so that the vocabulary has no say
MIN_STEPS = 6_500  # about; the global batch leaves the budget so many
MAX_WARMUP_STEPS = 40


def parse_depth(digits: str) -> int:
    """The 12 of d12."""
    if len(digits) > 6 or not DEPTHS[0] <= int(digits) <= DEPTHS[-1]:
        raise UserError(
            f"--config d{digits[:20]} is off the dial, which goes from d{DEPTHS[0]} to "
            f"d{DEPTHS[-1]}; the number is the model's layers"
        )
    if (depth := int(digits)) not in DEPTHS:
        raise UserError(f"the dial's depths are even: give --config d{depth - 1} or d{depth + 1}")
    return depth


def rule(depth: int) -> dict[str, Any]:
    """Flat options."""
    # A head for each layer, as in GPT-2. Shallow models are narrower, since they are for CPUs.
    heads = min(depth, math.ceil(depth**2 / 12))
    width = HEAD_WIDTH * heads
    context = min(max(128, 2 ** math.ceil(math.log2(width))), 2048)
    tokens = TOKENS_PER_WEIGHT * 12 * depth * width**2
    # The second term is nanochat's fit of the best batch: 2^19 tokens at d12, and a power law.
    batch_tokens = min(tokens / MIN_STEPS, 2**19 * (tokens / 1.7e9) ** 0.383)
    return _identity(depth) | {
        "model.heads": heads,
        "model.width": width,
        "model.context": context,
        "tokens": float(f"{tokens:.2g}"),
        "global_batch": max(8, 2 ** round(math.log2(batch_tokens / context))),
        "optimizer.name": "muon",
        "optimizer.lr": float(f"{0.1 / math.sqrt(width):.2g}"),
        "schedule.shape": "cooldown",
        "skip_spikes": True,
    }


def for_new_run(depth: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """The rule under the `given` options. What they leave open gives way to them."""
    flat = override(rule(depth), given)
    # With --exact the micro-batch decides the bits, so it cannot depend on the machine.
    flat.setdefault("batch", min(8, -(-flat["global_batch"] // 2)) if flat.get("exact") else "auto")
    config = Config.from_flat(flat)
    steps = config.steps or (config.tokens or math.inf) / config.tokens_per_step
    flat.setdefault("schedule.warmup_steps", int(min(MAX_WARMUP_STEPS, steps // 20)))
    return flat


def for_stored_run(
    depth: int, given: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """What a depth still asks of a run that has its values: to be of that depth and family.

    A run does not remember the micro-batch, unless all nodes must share it.
    """
    batch = {"batch": "auto"} if "batch" in per_node_options({**stored, **given}) else {}
    return _identity(depth) | batch | dict(given)


def _identity(depth: int) -> dict[str, Any]:
    return {"model.family": "qwen3", "model.activation": "auto", "model.layers": depth}

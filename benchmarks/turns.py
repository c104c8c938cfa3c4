"""A step on several workers, taking turns with the same work on one, so that drift meets both."""

import contextlib
import copy
import dataclasses
import statistics
import time
from typing import Any

from benchmarks import rig
from benchmarks.workers import Row
from elastic_gpt.distributed.world import World

MIN_ROUNDS = 7


def paired_speed(preset: str, options: dict[str, Any], seconds: float) -> Row:
    """Each round times one worker's micro-batch three ways: on rank 0 while the others rest, on
    all ranks at once with no all-reduce, and as part of a real step."""
    config, device, world = rig.set_up(preset, options | {"shares": "even"})
    together = rig.build_state(config, device, world)
    apart = copy.copy(together)  # the same tensors
    apart.config = dataclasses.replace(together.config, global_batch=config.max_micro_batch)
    ways = {"alone_s": (apart, World()), "compute_s": (apart, World()), "step_s": (together, world)}

    def once(way: str) -> float:
        state, own = ways[way]
        with contextlib.closing(reducer := state.layout.reducer(own)):
            stepper = rig.build_stepper(state, reducer)
            world.barrier()
            began = time.perf_counter()
            if way != "alone_s" or world.rank == 0:
                stepper.train_step()
                device.wait()
            return max(world.all_gather_json(time.perf_counter() - began))

    def one_round(index: int) -> dict[str, float]:
        order = list(ways) if world.size > 1 else ["step_s"]
        return {way: once(way) for way in order[:: 1 if index % 2 else -1]}

    warm = [one_round(index) for index in range(rig.WARM_UP_STEPS)]
    rounds = [one_round(i) for i in range(max(MIN_ROUNDS, round(seconds / warm[-1]["step_s"])))]
    row = {way: statistics.median(each[way] for each in rounds) for way in rounds[0]}
    if world.size > 1:
        ratios = [each["alone_s"] / each["step_s"] for each in rounds]
        row["efficiency"] = statistics.fmean(ratios)
        row["error"] = statistics.stdev(ratios) / len(ratios) ** 0.5
        row["waiting"] = statistics.fmean(1 - each["compute_s"] / each["step_s"] for each in rounds)
    return rig.speed(row, config, device, world)

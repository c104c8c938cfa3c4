"""A run's counters, and the learning rate and the end that follow from them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from elastic_gpt.config import Budget, Config


@dataclass(frozen=True)
class Plan:
    """A budget, with the step from which it holds and the share of the peak rate at that step."""

    budget: Budget
    from_step: int = 0
    from_scale: float = 0.0


@dataclass(frozen=True)
class Progress:
    plans: tuple[Plan, ...]  # every budget that the run has had; the last one holds
    step: int = 0
    position: int = 0  # sequences drawn, those of skipped batches included
    seconds: float = 0.0  # by rank 0's clock, without the pauses between generations
    skipped_in_a_row: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        plans = (Plan(**plan | {"budget": Budget(**plan["budget"])}) for plan in stored["plans"])
        return dataclasses.replace(cls(**stored), plans=tuple(plans))

    @property
    def budget(self) -> Budget:
        return self.plans[-1].budget


class Schedule:
    def __init__(self, config: Config, windows: int) -> None:
        self._config = config
        self._steps_per = {
            "steps": 1,
            "tokens": 1 / config.tokens_per_step,
            "epochs": windows / config.global_batch,
        }

    def total_steps(self, progress: Progress) -> int | None:
        """None for a budget in minutes."""
        budget = progress.budget
        if budget.unit == "minutes":
            return None
        return max(1, math.ceil(round(budget.amount * self._steps_per[budget.unit], 6)))

    def spent(self, progress: Progress) -> float:
        """The share of the budget. The run is over at 1."""
        total = self.total_steps(progress)
        return progress.step / total if total else progress.seconds / (60 * progress.budget.amount)

    def learning_rate(self, progress: Progress) -> float:
        """For the step that comes after `progress`."""
        return self._config.optimizer.lr * self._scale(progress)

    def with_budget(self, progress: Progress, budget: Budget | None) -> Progress:
        if budget is None or budget == progress.budget:
            return progress
        plan = Plan(budget, progress.step, self._scale(progress))
        return dataclasses.replace(progress, plans=(*progress.plans, plan))

    def _scale(self, progress: Progress) -> float:
        """The budget's curve, which a new run warms up to from 0, a new budget from its rate."""
        schedule, plan = self._config.schedule, progress.plans[-1]
        along = self.spent(progress)
        if schedule.shape == "cooldown":
            height = _clamp((1 - along) / schedule.cooldown)
        else:
            if total := self.total_steps(progress):
                along = (progress.step - schedule.warmup_steps) / max(
                    1, total - schedule.warmup_steps
                )
            height = (1 + math.cos(math.pi * _clamp(along))) / 2
        curve = schedule.floor + (1 - schedule.floor) * height
        warm = _clamp((progress.step - plan.from_step + 1) / max(1, schedule.warmup_steps))
        return plan.from_scale + (curve - plan.from_scale) * warm


def _clamp(share: float) -> float:
    return min(1.0, max(0.0, share))

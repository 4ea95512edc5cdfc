"""The time or step budget of a run, and learning-rate schedules over its progress."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from facetrain.core.errors import FacetrainError

DEFAULT_BUDGET = "1h"
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: object, key: str) -> float:
    """Return the seconds in a duration such as "90s", "5m", "2h" or "1h30m"."""
    text, pattern = str(value).lower(), r"(\d*\.?\d+)([smhd])"
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in re.findall(pattern, text))
    if not re.fullmatch(f"({pattern})+", text) or not seconds:
        raise FacetrainError(f"{key}={value} is not a duration; write it like 90s, 5m or 2h")
    return seconds


class Budget:
    """A limit in seconds or steps, and the amount used. Time between a stop and a resume is not counted."""

    def __init__(self, budget: object, steps: object) -> None:
        if budget is not None and steps is not None:
            raise FacetrainError(f"both budget={budget} and steps={steps} are set; set one of them to null")
        if not (steps is None or (isinstance(steps, int) and steps > 0)):
            raise FacetrainError(f"steps={steps} is invalid; expected an integer >= 1")
        budget = DEFAULT_BUDGET if budget is None else budget
        self.steps, self.seconds = steps, parse_duration(budget, "budget")
        self.label = f"{steps} steps" if steps else str(budget)
        self.step, self.start_time = 0, time.monotonic()
        self.elapsed = 0.0  # seconds, as last synchronized across processes
        self.finished = False  # set after the last validation

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def progress(self) -> float:
        return min(1.0, self.step / self.steps if self.steps else self.elapsed / self.seconds)


@dataclass(frozen=True)
class Schedule:
    """Maps `(step, progress)` to a learning-rate multiplier: a linear warm-up, times `decay`."""

    warmup_steps: int

    def __call__(self, step: int, progress: float) -> float:
        return min(1.0, (step + 1) / (self.warmup_steps + 1)) * self.decay(progress)

    def decay(self, progress: float) -> float:
        return 1.0


@dataclass(frozen=True)
class LinearDecay(Schedule):
    """Constant for `constant_fraction` of the run, then linear to zero."""

    constant_fraction: float

    def decay(self, progress: float) -> float:
        return 1.0 if progress <= self.constant_fraction else (1 - progress) / (1 - self.constant_fraction)


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Multiplies the learning rate by 0.1 at each of `milestones`, which are fractions of the run."""

    milestones: Sequence[float]

    def decay(self, progress: float) -> float:
        return 0.1 ** sum(progress >= milestone for milestone in self.milestones)

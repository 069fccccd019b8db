"""The candidates that `tune` tries, their blend, and its distillation into one student."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields

from duet_core.data.forecast import Forecast
from duet_core.data.known import from_columns
from duet_core.data.schema import Origin, Teacher
from duet_core.scoring.baselines import Naive
from duet_core.scoring.predictor import WeightedMean, forecast_windows, mean_forecast
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.distillation import distill, init_student
from duet_core.training.leaderboard import Trial
from duet_core.training.run import Candidate, Run
from duet_core.training.setup import NO_ROUTER, suited_lookbacks

MOST_CANDIDATES = 18  # a mean of more is hardly better
_MANY_WINDOWS = 2048

# Each kind is a change to the default recipe. Their errors differ, which is what a mean needs.
_KINDS: dict[str, dict[str, Any]] = {
    "default": {},
    "steady": {"layers": 1, "dropout": 0.4, "batch_size": 64, "learning_rate": 0.0015}
    | {"epochs": 14, "patience": 3},
    "broad": {"width": 128, "ff_width": 256},
    "wide": {"width": 256, "ff_width": 512, "layers": 1, "dropout": 0.15, "learning_rate": 0.0005},
    "head alone": {"body": False, "epochs": 100, "patience": 8},
    "with body": {"body": True, "epochs": 100, "patience": 8},
    "linear": {"head": "linear", "layers": 1, "dropout": 0.4, "epochs": 14, "patience": 3},
}
_NAIVE_WEIGHT = 0.5  # of the blend, where the last value is as good as the models
_NAIVE_IS_AS_GOOD = 0.03
_FAILED = 0.25  # past the tolerance: such a candidate is left out, whatever it adds


def planned_candidates(run: Run, lookbacks: list[int]) -> Iterator[Candidate]:
    """Yield every lookback of one kind, then of the next. What the user gave never changes."""
    example, given, rounds = run.longest, run.given, min(MOST_CANDIDATES // len(lookbacks), 8)
    model = example.checkpoint
    if run.options.recipe != "default" or run.earlier or model.training.schedule == "cosine":
        kinds = ["default"]
    elif run.is_seasonal and len(example.training) < _MANY_WINDOWS:
        kinds, rounds = ["head alone"], 4  # among more, one would validate well by luck
    elif run.is_seasonal:
        kinds = ["head alone", "with body", "head alone", "with body"]
        kinds += [] if given.keys() & {"head", "body"} else ["linear"]
    elif from_columns(model.schema.known):  # their effects take many epochs to learn
        kinds = ["default", "default", "broad"]
    elif len(example.training) >= _MANY_WINDOWS:
        kinds = ["steady", "default", "steady"]
    else:
        kinds = ["wide", "broad"]
    first_seed = int(given.get("seed", 0)) * MOST_CANDIDATES
    for number in range(rounds * len(lookbacks)):
        turn, which = divmod(number, len(lookbacks))
        kind, seed = kinds[turn % len(kinds)], (first_seed + number) % 2**32
        settings = _KINDS[kind] | given | {"lookback": lookbacks[which], "seed": seed}
        if kind == "linear" and "lookback" not in given:
            settings["lookback"] = min(suited_lookbacks(run.dataset, given)[-1], lookbacks[which])
        if settings.get("width", 64) % int(given.get("heads", 1)):
            kind, settings = "default", given | {"lookback": lookbacks[which], "seed": seed}
        yield Candidate(kind, settings)


def student_sizes(horizon: int, given: dict[str, Any]) -> dict[str, Any]:
    """Return the student's settings. A token far narrower than the horizon would lose detail."""
    heads = given.get("heads", 1)
    width = math.ceil((128 if horizon <= 192 else 256) / heads) * heads
    routing = {} if given.keys() & NO_ROUTER.keys() else NO_ROUTER
    return {"width": width, "ff_width": 2 * width, "layers": 2} | routing | given


@dataclass(frozen=True)
class Blend:
    """The mean of some trials, moved towards the last value by `naive_weight`."""

    members: list[Trial]
    naive_weight: float = 0.0

    @classmethod
    def chosen(cls, run: Run) -> "Blend":
        """Return the best blend. Seeds differ by luck, but a teacher may make a real difference."""
        kinds = [
            [one for one in run.trials if bool(one.soft_targets) == kind] for kind in (True, False)
        ]
        blends = [cls._among(pool, run.best) for pool in [run.trials, *kinds * all(kinds)]]
        return min(blends, key=lambda one: run.judge.loss(one.forecast))

    @classmethod
    def _among(cls, trials: list[Trial], best: Trial) -> "Blend":
        judge, forecasts = best.judge, [one.forecast for one in trials]
        chosen = [trials[at] for at in select_members(forecasts, judge.loss, judge.slack)]
        best_point = judge.loss(Forecast(best.forecast.point))
        if judge.loss(Naive(1)) > best_point * (1 + _NAIVE_IS_AS_GOOD):
            return cls(chosen)
        # Nearly a random walk: most of what was learned is noise, and more from more history.
        shortest = min(one.checkpoint.config.lookback for one in chosen)
        return cls(
            [one for one in chosen if one.checkpoint.config.lookback == shortest], _NAIVE_WEIGHT
        )

    @cached_property
    def forecast(self) -> Forecast:
        last_value = forecast_windows(Naive(1), self.members[0].judge.scorer.windows).point
        return mean_forecast([one.forecast for one in self.members], last_value, self.naive_weight)

    def weight_of(self, trial: Trial) -> float:
        return (trial in self.members) * (1 - self.naive_weight) / len(self.members)

    def origin(self) -> Origin:
        """Name all that it rests on. A member that had teachers passes its share on."""
        shares: dict[Teacher, float] = defaultdict(float)
        for member in self.members:
            origin = member.checkpoint.origin
            for one in origin.teachers if origin else [Teacher(member.name, 1.0)]:
                shares[replace_fields(one, weight=0.0)] += one.weight * self.weight_of(member)
        if self.naive_weight:
            shares[Teacher("last_value", 0.0)] += self.naive_weight
        return Origin("tune", tuple(replace_fields(one, weight=w) for one, w in shares.items()))

    def student(
        self, run: Run, deadline: float, refitted: list[Checkpoint] | None = None
    ) -> Checkpoint:
        """Distil the members on the training rows, or their `refitted` twins on all rows."""
        models, settings = refitted or [one.checkpoint for one in self.members], run.given
        # The student starts from the best of those that read the most, a seasonal one if any.
        longest = max(models, key=lambda one: (one.config.lookback, one.config.is_seasonal))
        config = longest.config
        if config.is_seasonal:
            settings = {"epochs": 24, "batch_size": longest.training.batch_size} | settings
        elif run.options.recipe == "default" and longest.training.schedule != "cosine":
            settings = student_sizes(config.horizon, run.given)
        windows = run.dataset.all_windows(config) if refitted else run.dataset.windows_of(config)[0]
        teacher = WeightedMean(
            [one.as_learned().predictor(run.device) for one in models], self.naive_weight
        )
        students = [replace(init_student(longest, settings), origin=self.origin())]
        return next(distill(teacher, students, windows, run.device, run.options.progress, deadline))


def select_members(
    forecasts: Sequence[Forecast], loss: Callable[[Forecast], float], slack: float
) -> list[int]:
    """The most candidates, best first, whose mean is within `slack` of the best such mean."""
    own = np.array([loss(one) for one in forecasts])
    limit = own.min() * (1 + slack + _FAILED)
    order = [int(index) for index in own.argsort(kind="stable") if own[index] <= limit]
    total, means = forecasts[0].apply(np.zeros_like), []
    for count, index in enumerate(order, 1):
        total = Forecast.combine([total, forecasts[index]], lambda pair: pair[0] + pair[1])
        means.append(loss(total.apply(partial(np.multiply, 1 / count))))
    return order[: np.flatnonzero(np.array(means) <= min(means) * (1 + slack))[-1] + 1]

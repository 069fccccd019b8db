import numpy as np
import pandas as pd
import pytest
from duet_core.tuning.blend import planned_candidates, select_members

from duet_core import TableOptions
from duet_core.data.arrays import Forecast
from duet_core.data.schema import Split
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.setup import prepare, suited_lookbacks
from tests.support import make_frame


def dataset(frame, **table):
    return Dataset.read(frame, DataOptions(table=TableOptions(**table)), None, Split())


@pytest.mark.parametrize(
    ("rows", "freq", "horizon", "expected"),
    [
        (12_000, "h", 96, [96, 168, 336, 504]),
        (12_000, "15min", 96, [96, 288, 480, 672]),
        (966, "W", 24, [156, 208, 312]),
        (144, "MS", 12, [24, 48, 60]),
        (60, "D", 3, [14, 21, 28]),
    ],
)
def test_lookbacks_are_whole_seasons_that_fit_the_table(rows, freq, horizon, expected):
    assert suited_lookbacks(dataset(make_frame(rows, freq)), {"horizon": horizon}) == expected


def test_no_lookback_leaves_a_young_entity_without_a_forecast():
    old = make_frame(4000)
    panel = pd.concat([old.assign(id="x"), old.assign(id="y"), old[-200:].assign(id="young")])
    assert 100 < max(suited_lookbacks(dataset(panel, id_column="id"), {"horizon": 24})) <= 200


def test_given_settings_are_in_every_candidate_and_seeds_differ():
    given = {"horizon": 6, "width": 24, "dropout": 0.25}
    example = prepare(dataset(make_frame(400)), {"lookback": 24, "epochs": 1} | given, "default")
    first, second = (
        list(planned_candidates([24, 48], given | {"seed": seed}, "default", example))
        for seed in (0, 1)
    )
    assert all(given.items() <= one.settings.items() for one in first)
    assert len({one.settings["seed"] for one in first + second}) == 2 * len(first)


def test_validation_drops_a_failure_and_keeps_what_is_only_a_little_worse():
    generator = np.random.default_rng(0)
    noises = [size * generator.normal(size=4000) for size in (1.1, 1.0, 3.0, 1.05)]

    def chosen(points):
        forecasts = [Forecast(one) for one in points]
        return select_members(forecasts, lambda one: np.abs(one.point).mean(), 0.02)

    assert chosen(noises) == [1, 3, 0]
    assert chosen([size * noises[1] for size in (1.0, 1.01, 1.2)]) == [0, 1]  # no mean helps these

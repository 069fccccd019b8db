import pandas as pd
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split
from duet_core.training.dataset import DataOptions, Dataset
from duet_core.training.setup import suited_lookbacks
from tests.support import make_frame


def dataset(frame, **table):
    return Dataset.read(frame, DataOptions(table=TableOptions(**table)), None, Split())


@pytest.mark.parametrize(
    ("rows", "freq", "horizon", "expected"),
    [
        (12_000, "h", 96, [96, 168, 336, 504]),
        (12_000, "15min", 96, [96, 288, 480, 672]),
        (966, "W", 24, [104, 156]),
        (144, "MS", 12, [24]),
        (60, "D", 3, [7]),
    ],
)
def test_lookbacks_are_whole_seasons_that_fit_the_table(rows, freq, horizon, expected):
    assert suited_lookbacks(dataset(make_frame(rows, freq)), {"horizon": horizon}) == expected


def test_no_lookback_leaves_a_young_entity_without_a_forecast():
    old = make_frame(4000)
    panel = pd.concat([old.assign(id="x"), old.assign(id="y"), old[-200:].assign(id="young")])
    assert 100 < max(suited_lookbacks(dataset(panel, id_column="id"), {"horizon": 24})) <= 200

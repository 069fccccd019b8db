"""A model's files give away no cell of its table, and a compiled one runs only if trusted."""

from pathlib import Path

import numpy as np
import pytest

from duet_core import train
from tests.support import FIXTURES, daily

FLAGS = ("--lookback", 12, "--horizon", 3, "--epochs", 1, "--width", 8, "--layers", 1)
RANDOM = np.random.default_rng(0)


def salaries():
    """Return a table whose known column acts, and whose lowest and highest cells are secrets."""
    salary = RANDOM.integers(31_000, 99_000, 300)
    salary[[5, 6]] = [30_417, 99_731]
    return daily(y=salary / 10_000 + RANDOM.normal(size=300), salary=salary)


@pytest.mark.parametrize(
    ("settings", "block"),
    [({"epochs": 0}, "raw.regression"), ({"epochs": 1, "head": "linear"}, "known")],
)
def test_no_cell_can_be_read_back_from_a_models_bounds(settings, block):
    model = train(salaries(), horizon=3, known="salary", **settings)
    assert (model.schema.ranges[1].low, model.schema.ranges[1].high) == (30_000, 100_000)
    ends = [model.weights[f"{block}.low"].min(), model.weights[f"{block}.high"].max()]
    # These lie a quarter of the rounded range beyond each of its ends.
    bounds = model.scaler.known.unscale(np.array(ends)[:, None])
    np.testing.assert_allclose(np.ravel(bounds), [12_500, 117_500], 1e-5)


def test_a_checkpoint_is_as_private_as_its_table(cli):
    salaries().to_csv("t.csv", index=False)
    Path("t.csv").chmod(0o600)
    cli("train", "t.csv", "--known", "salary", *FLAGS, "--refit")
    cli("calibrate", "ckpt.before-refit.pt", "t.csv", "-o", "new.pt")
    assert {path.stat().st_mode & 0o777 for path in Path().glob("*.pt")} == {0o600}


@pytest.mark.parametrize("command", ["verify", "predict", "evaluate", "compare", "bench"])
def test_a_library_runs_only_with_trust(cli, command):
    library, table = FIXTURES / "format-3/model.so", FIXTURES / "format-3/table.csv"
    more = {"verify": [], "bench": [], "compare": [library, table]}.get(command, [table])
    cli(command, library, *more, fails="--trust")

"""A model's files give away no cell of its table, and a compiled one runs only if trusted."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint
from tests.support import FIXTURES

FLAGS = ("--lookback", 12, "--horizon", 3, "--epochs", 1, "--width", 8, "--layers", 1)
RANDOM = np.random.default_rng(0)


def daily(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)))


def test_no_cell_is_exported_and_a_checkpoint_is_as_private_as_its_table(cli):
    frame = daily(y=RANDOM.normal(size=300), salary=RANDOM.integers(31_000, 99_000, 300))
    frame.loc[[5, 6], "salary"] = 30_417, 99_731
    frame.to_csv("t.csv", index=False)
    Path("t.csv").chmod(0o600)
    cli("train", "t.csv", "--known", "salary", *FLAGS, "--refit")
    cli("calibrate", "ckpt.before-refit.pt", "t.csv", "-o", "new.pt")
    assert {one.stat().st_mode & 0o777 for one in Path().glob("*.pt")} == {0o600}
    model = Checkpoint.load("ckpt.pt")
    assert (model.schema.ranges[1].low, model.schema.ranges[1].high) == (30_000, 100_000)
    bounds = [
        model.scaler.known.unscale(model.weights[f"known.{end}"].numpy()) for end in ("low", "high")
    ]
    np.testing.assert_allclose(np.ravel(bounds), [12_500, 117_500], 1e-5)


@pytest.mark.parametrize("command", ["verify", "predict", "evaluate", "compare", "bench"])
def test_a_library_runs_only_with_trust(cli, command):
    library, table = FIXTURES / "format-3/model.so", FIXTURES / "format-3/table.csv"
    more = {"verify": [], "bench": [], "compare": [library, table]}.get(command, [table])
    cli(command, library, *more, fails="--trust")

import numpy as np
import pytest
from click.testing import CliRunner

from duet_core.model.seasonal import SeasonalHead
from pretraining import __main__ as pretraining
from pretraining.examples import Mixture
from tests.support import ROOT

SHIPPED = ROOT / "duet_core/model/seasonal.npz"


@pytest.mark.slow
def test_one_seed_gives_one_file_of_the_shipped_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(pretraining, "_ROUND", 3)
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)  # which outlives the test
    made = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        arguments = [str(tmp_path / f"{name}.npz"), "--steps", "3", "--seed", str(seed)]
        CliRunner().invoke(pretraining.main, arguments, catch_exceptions=False)
        made.append(dict(np.load(tmp_path / f"{name}.npz")))
    shapes = [{key: one.shape for key, one in own.items()} for own in (made[0], np.load(SHIPPED))]
    assert shapes[0] == shapes[1]
    assert [np.array_equal(made[0]["read.weight"], one["read.weight"]) for one in made[1:]] == [
        1,
        0,
    ]
    assert SHIPPED.stat().st_size < 1e6


@pytest.mark.slow
def test_the_shipped_weights_suit_todays_simulator_and_features():
    shipped, batch = SeasonalHead(20), next(iter(Mixture(123).shuffled(8, 512, 6)))
    shipped.load_pretrained()
    own, blank = (
        pretraining.loss_of(one, batch, False) for one in (shipped, pretraining.untrained())
    )
    assert own < 0.75 * blank

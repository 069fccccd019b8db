import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch.utils._pytree import tree_map

from pretraining import __main__ as pretraining
from pretraining.examples import examples_of
from pretraining.learner import untrained
from pretraining.simulator.frequencies import FREQUENCIES
from pretraining.simulator.parts import Noise, Parts
from pretraining.tables import Tables
from tests.support import ROOT

SHIPPED = ROOT / "duet_core/model/head.npz"

pytestmark = pytest.mark.slow


def test_one_seed_gives_one_file_of_the_shipped_kind(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)  # It would outlive the test.
    made = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        sizes = ["--tables", "2", "--windows", "16", "--steps-per-table", "1"]
        arguments = [str(tmp_path / f"{name}.npz"), *sizes, "--seed", str(seed)]
        CliRunner().invoke(pretraining.main, arguments, catch_exceptions=False)
        made.append(dict(np.load(tmp_path / f"{name}.npz")))
    first, again, other = made
    assert {name: weight.shape for name, weight in first.items()} == {
        name: weight.shape for name, weight in np.load(SHIPPED).items()
    }
    assert np.array_equal(first["read.weight"], again["read.weight"])
    assert not np.array_equal(first["read.weight"], other["read.weight"])
    assert SHIPPED.stat().st_size < 1e6


def test_every_family_is_finite_at_every_frequency():
    random = np.random.default_rng(0)
    noise = Noise(random)
    for frequency in FREQUENCIES:
        draw = Parts(random, noise, 4, 300, frequency.season, frequency.long_season, 200)
        for family in frequency.families:
            series = family(draw)
            assert series.shape == (4, 300)
            assert np.isfinite(series).all(), (family.__name__, frequency.season)


def test_the_shipped_weights_suit_todays_simulator_and_features():
    shipped = untrained()
    shipped.load_state_dict({name: torch.tensor(array) for name, array in np.load(SHIPPED).items()})
    tables = Tables(seed=123, windows=64, cells=8000)
    parts = [examples_of(tables[number], shipped, count=64, steps=8) for number in range(30)]
    examples = tree_map(lambda *columns: torch.cat(columns), *parts)

    def usual_error(head):
        # Jumps that nothing foretells would swamp a mean.
        mean, _ = head(examples.features)
        return (mean - examples.outcomes).abs().mean(1).median()

    assert usual_error(shipped) < 0.85 * usual_error(untrained())

"""The choice of settings, and its reasons."""

from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest

from duet_core import Checkpoint, train
from duet_core.config import RECIPES, SETTINGS, ModelConfig, SettingKeywords, Settings, TrainConfig
from duet_core.errors import ConfigError
from duet_core.preparation.choice import choose_settings
from duet_core.preparation.lookbacks import linear_lookbacks
from duet_core.preparation.reading import read_for_new_model
from duet_core.preparation.request import fit_request, parse_request
from tests.support import TINY, make_frame


def facts_of(frame, horizon=6, **keywords):
    return read_for_new_model(frame, parse_request(horizon, keywords)).facts


def chosen(frame, horizon=6, **keywords):
    request = fit_request(horizon, **keywords)
    return choose_settings(request, read_for_new_model(frame, request).facts)


def test_the_typed_settings_are_those_of_the_configs():
    assert {*SettingKeywords.__annotations__, "horizon"} == set(SETTINGS)
    fields = {*ModelConfig.__struct_fields__, *TrainConfig.__struct_fields__}
    assert set(Settings.__annotations__) == fields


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
def test_linear_lookbacks_are_whole_seasons_that_fit_the_table(rows, freq, horizon, expected):
    assert linear_lookbacks(facts_of(make_frame(rows, freq), head="linear"), horizon) == expected


def test_no_linear_lookback_leaves_a_young_entity_without_a_forecast():
    old = make_frame(4000)
    panel = pd.concat([old.assign(id="x"), old.assign(id="y"), old[-200:].assign(id="young")])
    assert 100 < max(linear_lookbacks(facts_of(panel, head="linear", id_column="id"), 24)) <= 200


def test_the_seasonal_lookback_is_that_of_the_longest_entity():
    days = make_frame(100, "D", names="y")
    young = [days[-13:].assign(unique_id=f"new {number}") for number in range(9)]
    choice = chosen(pd.concat([days.assign(unique_id="old"), *young]), season=7)
    assert choice.config.lookback == 100
    assert choice.reasons["lookback"] == "the longest series has so many rows"


@pytest.mark.parametrize("head", ["seasonal", "linear"])
def test_every_value_that_is_not_the_recipes_has_a_reason(head):
    request = parse_request(6, {"head": head, "seed": 3})
    choice = choose_settings(request, read_for_new_model(make_frame(300), request).facts)
    unexplained = {"head", "seed"} - {k for k, why in choice.reasons.items() if why == "given"}
    assert not unexplained
    recipe = RECIPES["default"]
    for config in choice[:2]:
        for field in msgspec.structs.fields(config):
            if getattr(config, field.name) != recipe.get(field.name, field.default):
                assert choice.reasons[field.name]


def test_one_threshold_tells_whether_a_table_is_long():
    request = parse_request(6, {})
    facts = facts_of(make_frame(300))
    short, long = (choose_settings(request, replace(facts, training_rows=n)) for n in (1999, 2000))
    assert (short.config.body, short.training.patience) == (False, 2)
    assert (long.config.body, long.training.patience) == (True, 5)


def test_a_checkpoint_keeps_the_reasons(tmp_path):
    train(make_frame(300), tmp_path / "m.pt", epochs=1, **TINY)
    reasons = Checkpoint.load(tmp_path / "m.pt").reasons
    assert (reasons["lookback"], reasons["channels"]) == ("given", "the table's")


def test_sparse_sales_get_the_loss_of_the_mean_and_an_outlier_does_not():
    generator = np.random.default_rng(0)
    days = make_frame(200, "D", names="y")
    assert chosen(days.assign(y=generator.poisson(0.4, 200))).training.loss == "mse"
    with_outlier = chosen(days.assign(y=days.y.mask(days.index == 190, 1e5)))
    assert (with_outlier.training.loss, with_outlier.training.window_loss) == ("mae", True)


def test_a_size_of_the_body_asks_for_a_body():
    choice = chosen(make_frame(300, names="y"), width=16)
    assert (choice.config.body, choice.reasons["body"]) == (True, "width was given")


@pytest.mark.parametrize(
    ("keywords", "phrase"),
    [
        ({"head": "linear", "season": 7}, "season= is for the seasonal head"),
        ({"head": "linear", "anchor": 0.5}, "anchor= is for the seasonal head"),
        ({"head": "linear", "minutes": 0}, "needs an epoch"),
        ({"body": False, "layers": 3}, "layers= shapes DUET's body"),
        ({"minutes": 0, "width": 16}, "width= shapes DUET's body"),
        ({"minutes": 0, "body": True}, "needs training"),
        ({"minutes": 0, "epochs": 5}, "trains nothing, so it cannot follow epochs="),
        ({"minutes": "5"}, "minutes= takes a number"),
        ({"known_width": 8}, "this model has none"),
        ({"candidates": 2}, "needs minutes="),
        ({"teacher": "amazon/chronos-2"}, "needs minutes="),
        ({"calendar": "no"}, "True or False"),
        ({"refit": 0}, "True or False"),
        ({"holidays": True}, "takes a name"),
        ({"recipe": "theirs"}, "unknown recipe"),
    ],
)
def test_a_keyword_that_would_be_ignored_is_refused(keywords, phrase):
    with pytest.raises(ConfigError, match=phrase):
        chosen(make_frame(100), **keywords)


@pytest.mark.parametrize("name", ["freq", "label_len", "num_workers", "seq_len", "channels"])
def test_a_name_of_a_config_file_is_no_keyword(name):
    with pytest.raises(ConfigError, match=f"has no keyword '{name}'"):
        train("absent.csv", horizon=6, **{name: 3})

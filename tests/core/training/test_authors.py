import argparse
import json

import numpy as np
import pytest
import torch

from duet_core import import_checkpoint
from duet_core.errors import ConfigError, ModelFileError
from tests.support import case_folder, load_case, make_frame

TOY = case_folder("toy")
CONFIG = json.loads((TOY / "config.json").read_text())
STATE = torch.load(TOY / "ckpt.pt", weights_only=True)
NAMES = list("gfedcba")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "theirs.pt")
        return tmp_path / "theirs.pt"

    return save


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("config_key", ["config", "config_dict"])
@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_every_wrapping_gives_the_same_model(saved, key, config_key, prefix):
    state = {prefix + name: value for name, value in STATE.items()}
    imported = import_checkpoint(saved({key: state, config_key: CONFIG, "epoch": 3}))
    expected, _ = load_case("toy")
    assert imported.config == expected.config
    torch.testing.assert_close(imported.weights, expected.weights)


def test_says_what_was_left_to_the_authors_defaults(caplog):
    imported = import_checkpoint(TOY / "ckpt.pt", config={"norm": False, "k": 2, "patch_len": 48})
    assert (imported.config.heads, imported.config.lookback, imported.config.experts) == (8, 16, 6)
    assert "heads (n_heads) = 8" in caplog.text
    assert "top_k" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({}, "do not reveal n_heads"),
        ({"config": CONFIG | {"d_model": 16}}, r"width \(d_model\) = 16, and the weights have 8"),
        ({"config": CONFIG | {"enc_in": 3}}, "enc_in"),
        ({"config": CONFIG | {"n_heads": 3}}, "must divide"),
        ({"config": CONFIG | {"n_head": 2}}, "did you mean 'n_heads'"),
        ({"config": CONFIG | {"norm": True}}, "holds no scaler"),
        ({"config": CONFIG | {"norm": True}, "data": make_frame(names=NAMES)}, "split="),
        ({"config": CONFIG | {"norm": True}, "scaler": {"mean": [0], "std": [1]}}, "7 finite"),
        ({"config": CONFIG, "scaler": {"mean": [0] * 7, "std": [1] * 7}}, "norm false"),
        ({"config": CONFIG, "channels": ["a", "b"]}, "7 different names"),
    ],
)
def test_guesses_nothing(arguments, phrase):
    with pytest.raises(ConfigError, match=phrase):
        import_checkpoint(TOY / "ckpt.pt", **arguments)


def test_refuses_a_config_that_contradicts_the_embedded_one(saved):
    with pytest.raises(ConfigError, match="4 in config=, and 2 in the file"):
        import_checkpoint(saved({"model": STATE, "config": CONFIG}), config={"n_heads": 4})


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ({"channel_transformer.layers.0.weight": torch.zeros(1)}, "BasicTS"),
        ({"model": STATE, "args": argparse.Namespace()}, "needs code to load .argparse.Namespace"),
        ({"fc.weight": torch.zeros(1)}, "no DUET weights"),
        ([1, 2], "not a state dict"),
        ({k: v for k, v in STATE.items() if k != "linear_head.0.bias"}, "head.bias"),
        (STATE | {"linear_head.0.bias": torch.full((5,), torch.nan)}, "not finite"),
    ],
)
def test_refuses_other_files_by_name(saved, content, phrase):
    with pytest.raises(ModelFileError, match=phrase):
        import_checkpoint(saved(content), config=CONFIG)


def test_takes_the_scaler_from_the_training_rows_and_names_from_the_table():
    frame = make_frame(400, names=NAMES)
    imported = import_checkpoint(
        TOY / "ckpt.pt", config=CONFIG | {"norm": True}, data=frame, split="0.6,0.2,0.2", rows=300
    )
    np.testing.assert_allclose(imported.scaler.mean, frame[NAMES][:180].mean())
    np.testing.assert_allclose(imported.scaler.std, frame[NAMES][:180].std(ddof=0))
    assert imported.schema.channels == tuple(NAMES)
    assert imported.intervals.windows == len(imported.validation) == 56

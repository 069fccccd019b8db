"""Helpers that many tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec.structs import replace as replace_fields

from duet_core import Checkpoint, import_checkpoint
from duet_core.config import resolve
from duet_core.data.known import Feature, cardinalities
from duet_core.data.regression import fit_regression
from duet_core.data.schema import Scaler, Schema
from duet_core.data.windows import Windows
from duet_core.head_config import PRETRAINED, HeadConfig
from duet_core.model.duet import Duet
from duet_core.model.module import DuetModule
from duet_core.model.pretrained import untrained_weights
from duet_export import Forecaster, export_onnx
from duet_export.backends.pytorch import eager_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats import framing as checksum
from duet_export.formats.file import ModelFile
from duet_export.reference import probes
from duet_export.reference.self_test import describe

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
SYNTHETIC_CASES = sorted(path.name for path in (FIXTURES / "reference").iterdir())
CASES = [*SYNTHETIC_CASES, "etth1_trained"]
SMALL = {"head": "linear", "width": 16, "ff_width": 16, "router_width": 8, "layers": 1}
# A small table trains at batch 8 by default. This takes a quarter of the steps, at twice the rate.
TINY = SMALL | {"lookback": 24, "horizon": 6, "batch_size": 32, "learning_rate": 0.002}
# This is the seasonal head of stored files, which needs complete windows.
SEASONAL = {
    "head": "seasonal",
    "season": 6,
    "lookback": 40,
    "window_units": True,
    "quantiles": HeadConfig().grid,
    "sums": True,
    "head_config": HeadConfig(),
}
NO_BODY = {"body": False, "experts": 1, "top_k": 1}
HEAD_ALONE = SEASONAL | NO_BODY
# This is the seasonal head of new models, which reads raw windows.
RAW = SEASONAL | {"quantiles": PRETRAINED.grid, "head_config": PRETRAINED}
RAW_HEAD_ALONE = RAW | NO_BODY


def shared(*parts):
    """A file of real data, which the project cannot ship."""
    folder = os.environ.get("DUET_SHARED")
    if not folder or not (path := Path(folder, *parts)).exists():
        pytest.skip(f"needs {'/'.join(parts)} under $DUET_SHARED; real data is not distributed")
    return path


def case_folder(name):
    return FIXTURES / "reference" / name if name in SYNTHETIC_CASES else shared("reference", name)


def load_case(name):
    folder = case_folder(name)
    arrays = dict(np.load(folder / "eval.npz"))
    scaler = None
    if "scaler_mean" in arrays:
        scaler = {"mean": arrays["scaler_mean"], "std": arrays["scaler_std"]}
    return import_checkpoint(
        folder / "ckpt.pt", config=folder / "config.json", scaler=scaler
    ), arrays


FEATURES = (
    Feature("price", "number", mean=1e4, std=50.0),
    Feature("sky", "category", ("rain", "sun", "other")),
    Feature("month", "calendar", tuple(range(1, 13)), mean=1.0),
)


def random_checkpoint(seed=0, mean=0.0, std=1.0, windows=0, known=(), **settings):
    """An untrained model with every weight off its initial value, so that no term can hide.

    With the settings `RAW` and `known` values, it has a regression on those as well as a network.
    """
    config, training = resolve(
        TINY | {"channels": 4, "cardinalities": cardinalities(known)} | settings
    )
    generator = np.random.default_rng(seed)
    spread = std * generator.uniform(0.5, 2, config.channels)
    centre = mean + spread * generator.normal(size=config.channels)
    scaler = Scaler(centre, spread).with_known(known)
    validation = _waves(config, scaler, windows, generator) if windows else None
    regression = None
    if config.reads_raw_windows and known:
        regression = _regression_with_clear_effects(config, scaler, known, generator)
        head_config = replace_fields(config.head_config, regression=regression.config)
        config = replace_fields(config, head_config=head_config)
    return Checkpoint(
        config=config,
        training=training,
        weights=_moved_weights(config, scaler, regression, seed),
        scaler=scaler,
        schema=Schema(channels=tuple(f"c{index}" for index in range(config.channels)), known=known),
        validation=validation,
    )


def _moved_weights(config, scaler, regression, seed):
    torch.manual_seed(seed)
    weights = Duet(config).state_dict()
    if config.reads_raw_windows:
        pretrained = untrained_weights(config, scaler, scaler.std, regression)
        weights |= {name: torch.from_numpy(weight) for name, weight in pretrained.items()}
    # The fixed tables stay as they are, and the seasonal head moves less than the body.
    move_of_block = {"reader": 0, "raw": 0, "seasonal": 0.002}
    for name, weight in weights.items():
        block, _, _ = name.partition(".")
        weights[name] = weight + move_of_block.get(block, 0.05) * torch.randn_like(weight)
    if "units.least" in weights:
        # Training measures this floor, and never leaves it near zero.
        weights["units.least"] = torch.full((config.channels, 1), 0.01)
    return weights


def _ordinary_known(config, scaler, rows, generator):
    windows = probes.ordinary_known(config, rows - config.lookback - config.horizon + 1, generator)
    return scaler.known.unscale(np.concatenate(windows)[:rows]).astype(np.float32)


def _waves(config, scaler, windows, generator):
    """So many consecutive windows of noisy waves."""
    time = np.arange(config.lookback + config.horizon + windows - 1)[:, None]
    waves = np.sin(time / generator.uniform(2, 9, config.channels))
    rows = scaler.unscale(waves + generator.normal(0, 0.3, waves.shape)).astype(np.float32)
    known = _ordinary_known(config, scaler, len(rows), generator) if scaler.known else None
    return Windows(rows, np.arange(windows), config.lookback, config.horizon, known=known)


def _regression_with_clear_effects(config, scaler, features, generator):
    rows = 10 * (config.lookback + config.horizon)
    known = _ordinary_known(config, scaler, rows, generator)
    effects = scaler.known.scale(known) @ generator.uniform(1, 2, (len(features), config.channels))
    values = 100 + effects + generator.normal(0, 0.3, effects.shape)
    offsets = np.array([0, rows])
    return fit_regression(
        values, known, offsets, features, season=config.season, lookback=config.lookback
    )


def calibrated(checkpoint):
    """With intervals, or with a calibration of its quantiles, from its own validation windows."""
    return checkpoint.calibrated(checkpoint.validation)


def histories(checkpoint, count, seed=5):
    scaled = probes.ordinary_history(checkpoint.config, count, np.random.default_rng(seed))
    return checkpoint.scaler.unscale(scaled).astype(np.float32)


def forecast(module, scaler, history, **more):
    return DuetModule(module, scaler).forecast({"history": history} | more).point


def scaled_input(module, scaler, history):
    dtype = module.head.weight.dtype if module.reference else torch.float64
    return torch.from_numpy(scaler.scale(history)).to(dtype)


def as_model(function, checkpoint):
    """A function from history to forecast, as a gate takes it."""
    return LoadedModel(lambda inputs: {"forecast": function(**inputs)}, describe(checkpoint))


def eager_function(checkpoint):
    model = eager_model(checkpoint)
    return lambda history: model.run({"history": history}).point


def metadata_of(path):
    return ModelFile.read(path).metadata


def assert_parity(actual, expected, scaler):
    """The export tolerance, written out here so that the tests do not trust the gate's."""
    allowed = 1e-4 * np.maximum(1, np.abs(scaler.scale(expected)))
    allowed += 2 * np.spacing(np.abs(expected).astype(np.float32)) / scaler.std
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) / scaler.std / allowed).max() <= 1


def make_frame(rows=200, freq="h", start="2024-01-01", names=("a", "b", "c"), seed=0, tz=None):
    generator = np.random.default_rng(seed)
    waves = np.sin(np.arange(rows)[:, None] * 2 * np.pi / 12 + np.arange(len(names)))
    values = (20 + 5 * waves + generator.normal(0, 0.5, waves.shape)).round(2)
    frame = pd.DataFrame(values, columns=list(names))
    frame.insert(0, "date", pd.date_range(start, periods=rows, freq=freq, tz=tz))
    return frame


def edit_metadata(source, target, change):
    import onnx

    model = onnx.load(source)
    metadata = json.loads(model.metadata_props[0].value)
    change(metadata)
    model.metadata_props[0].value = json.dumps(metadata)
    onnx.save(model, target)
    return target


def edit_weight(source, target, name, change):
    import onnx

    model = onnx.load(source)
    tensor = next(one for one in model.graph.initializer if one.name == name)
    changed = change(onnx.numpy_helper.to_array(tensor))
    tensor.CopyFrom(onnx.numpy_helper.from_array(changed, name))
    # With a right checksum, as a wrong exporter would write it.
    content = model.SerializeToString()
    Path(target).write_bytes(checksum.sealed(content[:-11] + b'00000000"}}'))
    return target


def python(code, *arguments, executable=sys.executable, **options):
    """Run `code` in a fresh interpreter and return its stdout."""
    command = [executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr + done.stdout[-5000:]
    return done.stdout


def daily(**columns):
    frame = pd.DataFrame(columns)
    return frame.assign(day=pd.date_range("2020-01-01", periods=len(frame)))


def exported(checkpoint, folder):
    export_onnx(checkpoint, folder / "m.onnx")
    return Forecaster.load(folder / "m.onnx")

"""Importing weights that were trained with the DUET authors' code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from msgspec.structs import replace as replace_fields
from torch import Tensor

from duet_core.config import (
    SettingsSource,
    as_settings,
    read_json_object,
    read_settings,
    resolve,
    spelled,
)
from duet_core.data.names import clean_name
from duet_core.data.schema import Part, Scaler, Schema, Shares, Split
from duet_core.errors import ConfigError, ModelFileError
from duet_core.files import PathLike, permissions
from duet_core.keywords import public
from duet_core.logs import log
from duet_core.messages import option
from duet_core.preparation.choice import Choice
from duet_core.preparation.dataset import fit_scaler
from duet_core.preparation.schemas import schema_of
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source, read_table, windows_in
from duet_core.training.checkpoint import Checkpoint, StateDict, check_weights
from duet_core.training.kept_windows import keep_for_parity
from duet_core.training.torch_files import is_ours, load_tensors

# These settings change the forecast, and leave no trace in the weights' shapes.
_UNSEEN = ("heads", "top_k", "moving_average", "channel_independent", "activation", "scale")

# Training scripts wrap the weights, and any config, under these keys.
_KEYS_OF_WEIGHTS = ("state_dict", "model_state_dict", "model")
_KEYS_OF_CONFIG = ("config", "config_dict")

# These are the constants 0 and 1 of the router's noise, which their model stores as buffers.
_CONSTANTS = ("cluster.mean", "cluster.std")

# Each pattern in the authors' names of weights is replaced in turn.
_RENAMES = (
    (r"^cluster\.gate\.distribution_fit", "router.score"),
    (r"^cluster\.noise\.distribution_fit", "router.noise"),
    (r"^cluster\.W_h", "router.mix"),
    (r"^cluster\.experts\.(\d+)\.Linear_Seasonal", r"experts.\1.seasonal"),
    (r"^cluster\.experts\.(\d+)\.Linear_Trend", r"experts.\1.trend"),
    (r"^cluster\.revin\.affine_weight", "revin.gain"),
    (r"^cluster\.revin\.affine_bias", "revin.shift"),
    (r"^mask_generator\.A", "mask.metric"),
    (r"^Channel_transformer\.attn_layers", "transformer.layers"),
    (r"^Channel_transformer\.norm", "transformer.norm"),
    (r"_projection\.", "."),
    (r"\.conv1\.", ".expand."),
    (r"\.conv2\.", ".contract."),
    (r"\.norm1\.", ".attention_norm."),
    (r"\.norm2\.", ".output_norm."),
    (r"^linear_head\.0", "head"),
)

ScalerSource = Mapping[str, Sequence[float]] | PathLike


@public
def import_checkpoint(
    path: PathLike,
    *,
    config: SettingsSource | None = None,
    data: Source | None = None,
    split: Shares | None = None,
    rows: int | None = None,
    scaler: ScalerSource | None = None,
    channels: Sequence[str] | None = None,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> Checkpoint:
    """Turn a file of the authors' weights into a checkpoint. Nothing is guessed.

    Args:
        path: A state dict, alone or wrapped. No code in it is run.
        config: The run's hyper-parameters, as a mapping or a JSON file, unless `path` has them.
        data: The training table. It gives the channels' names and real windows for the gates.
        split: The shares that training used. With `data`, they give the scaler and the intervals.
        rows: How many time steps from the start training used.
        scaler: `mean` and `std`, each `[channels]`, as a mapping or a JSON file.
        channels: The channels' names, in the model's order.

    Raises:
        ConfigError: The config is absent or contradicts the weights, or the scaler is not known.
        ModelFileError: The file does not hold the weights of the authors' DUET.
        DataError: The table does not suit the model.
    """
    table_options = merge_options(table, table_keywords)
    state, embedded_config = _unwrap(load_tensors(path, str(path)), path)
    weights = _rename(state)
    choice = _settings(weights, embedded_config, config)
    check_weights(weights, choice.config)
    count = choice.config.channels

    if not choice.training.scale and scaler is not None:
        raise ConfigError(
            f"the config has norm false, so the model used no scaler: drop {option('scaler')}"
        )
    fits_scaler = choice.training.scale and scaler is None
    if fits_scaler and (data is None or split is None):
        raise ConfigError(
            "the model was trained on scaled data, and its file holds no scaler. Give the values "
            f"with {option('scaler', 'S.json')}, or the training table with {option('data')} and "
            f"the {option('split')} (and {option('rows')}) that training used"
        )
    if data is None and table_options != TableOptions():
        raise ConfigError(f"the table options are for a table, so they need {option('data')}")
    schema = _named_schema(channels, count)
    parts = Split().changed(split, rows)
    checkpoint = Checkpoint(
        config=choice.config,
        training=choice.training,
        weights=weights,
        scaler=Scaler.identity(count) if scaler is None else read_scaler(scaler, count),
        schema=replace_fields(schema, split=parts),
        reasons=choice.reasons,
    )
    if data is None:
        return checkpoint

    loaded = read_table(data, table_options, schema)
    loaded.check_rows(rows)
    checkpoint = replace(
        checkpoint,
        schema=schema_of(loaded, parts, None),
        scaler=fit_scaler(loaded, parts) if fits_scaler else checkpoint.scaler,
        permissions=permissions(data),
    )
    # Without the split no row is known to be held out, so the rows serve only the gates.
    part: Part = "all" if split is None else "validation"
    windows = windows_in(loaded, choice.config.lookback, choice.config.horizon, parts, part)
    if split is None:
        return replace(checkpoint, validation=keep_for_parity(windows))
    return checkpoint.calibrated(windows, note=True)


def _named_schema(channels: Sequence[str] | None, count: int) -> Schema:
    if channels is None:
        return Schema.unnamed(count)
    names = tuple(clean_name(name) for name in channels)
    if len(names) != count or len(set(names) - {""}) != count:
        raise ConfigError(f"{option('channels')} needs {count} different names, got {list(names)}")
    return Schema(channels=names)


def _unwrap(content: Any, path: PathLike) -> tuple[StateDict, Mapping[str, Any] | None]:
    """Return the weights in a file, under the authors' names, and any config beside them."""
    if is_ours(content):
        raise ConfigError(f"{path} is a duet-export checkpoint already, and needs no import")
    if not isinstance(content, Mapping):
        raise ModelFileError(f"{path} holds a {type(content).__name__}, not a state dict")
    entries = _first_mapping(content, _KEYS_OF_WEIGHTS) or content
    state = {
        re.sub(r"^(module\.)+", "", str(key)): value  # DataParallel adds that prefix.
        for key, value in entries.items()
        if isinstance(value, Tensor)
    }
    if any("channel_transformer.layers." in key for key in state):
        raise ModelFileError(
            f"{path} comes from BasicTS, whose DUET masks with minus infinity and so computes "
            "another function. Retrain with duet-export train"
        )
    if "mask_generator.A" not in state:
        raise ModelFileError(f"{path} holds no DUET weights: 'mask_generator.A' is absent")
    return state, _first_mapping(content, _KEYS_OF_CONFIG)


def _first_mapping(content: Mapping[str, Any], keys: Sequence[str]) -> Mapping[str, Any] | None:
    for key in keys:
        if isinstance(inner := content.get(key), Mapping):
            return inner
    return None


def our_key(key: str) -> str:
    """Translate the name of one of the authors' weights into ours."""
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _rename(state: StateDict) -> StateDict:
    """Return the weights under our names and in our shapes."""
    weights = {}
    for key, value in state.items():
        if key in _CONSTANTS:
            continue
        # Their feed-forward layers are convolutions of width 1, and ours are plain matrices.
        matrix = value.squeeze(-1) if value.ndim == 3 else value
        weights[our_key(key)] = matrix.detach().float().clone()
    if "router.mix" not in weights:
        log.warning("no cluster.W_h: trained before 10 January 2025, when only diag(A) acted")
        weights["mask.metric"] = weights["mask.metric"].diag().diag()
        weights["router.mix"] = torch.eye(_count_numbered(weights, "experts."))
    return weights


def _count_numbered(weights: StateDict, prefix: str) -> int:
    """Count the modules in a list, whose weights' names have a number after `prefix`."""
    rests = [key.removeprefix(prefix) for key in weights if key.startswith(prefix)]
    return len({rest.partition(".")[0] for rest in rests})


def _sizes_in(weights: StateDict) -> dict[str, int]:
    """Return the settings that the weights' shapes reveal."""
    try:
        router_width, lookback = weights["router.score.0.weight"].shape
        horizon, width = weights["head.weight"].shape
        return {
            "lookback": lookback,
            "router_width": router_width,
            "horizon": horizon,
            "width": width,
            "channels": weights["revin.gain"].shape[0],
            "ff_width": weights["transformer.layers.0.expand.weight"].shape[0],
            "layers": _count_numbered(weights, "transformer.layers."),
            "experts": _count_numbered(weights, "experts."),
        }
    except (KeyError, IndexError, ValueError) as error:
        raise ModelFileError(f"the DUET weights are incomplete: {error}") from error


def _settings(
    weights: StateDict, embedded: Mapping[str, Any] | None, config: SettingsSource | None
) -> Choice:
    """Join the shapes, the config in the file and the user's config, which must all agree."""
    if config is None and embedded is None:
        raise ConfigError(
            "these are weights from the DUET authors' code, whose shapes do not reveal n_heads, "
            "k, moving_avg, CI, activation or norm. Pass the run's hyper-parameters with "
            f"{option('config')}"
        )
    sizes = _sizes_in(weights)
    in_file = _as_their_code_reads(embedded)
    from_user = _as_their_code_reads(config)
    for name in _UNSEEN:
        if name in in_file and name in from_user and from_user[name] != in_file[name]:
            raise ConfigError(
                f"{spelled(name)} is {from_user[name]} in {option('config')}, and "
                f"{in_file[name]} in the file"
            )
    given = in_file | from_user
    for name, size in sizes.items():
        # A config may hold 96, 96.0 or "96".
        if name in given and str(given[name]) not in (str(size), str(float(size))):
            raise ConfigError(
                f"the config has {spelled(name)} = {given[name]}, and the weights have {size}"
            )
    model_config, training = resolve(given | sizes, "authors")
    if absent := [name for name in _UNSEEN if name not in given]:
        defaults = as_settings(model_config, training)
        taken = ", ".join(f"{spelled(name)} = {defaults[name]}" for name in absent)
        log.warning("not in the config, so left to the authors' defaults: %s", taken)
    reasons = dict.fromkeys(given, "in the run's config")
    reasons |= dict.fromkeys(sizes, "the weights have this size")
    return Choice(model_config, training, reasons)


def _as_their_code_reads(source: SettingsSource | None) -> dict[str, Any]:
    """Read a config. In the authors' code, any unknown activation is GELU, and any loss Huber's."""
    settings = read_settings(source)
    if settings.get("activation", "gelu") not in ("relu", "gelu"):
        log.warning("activation %r ran as GELU in the authors' code", settings["activation"])
        settings["activation"] = "gelu"
    if settings.get("loss", "MAE") not in ("MAE", "MSE"):
        settings["loss"] = "huber"
    return settings


def read_scaler(source: ScalerSource, channels: int) -> Scaler:
    """Read a mapping or a JSON file that has `mean` and `std`, each `[channels]`."""
    values = source if isinstance(source, Mapping) else read_json_object(source)
    expected = f'the scaler needs "mean" and "std", each {channels} finite numbers, std above 0'
    try:
        mean = np.array(values["mean"], np.float64)
        std = np.array(values["std"], np.float64)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(expected) from error
    is_whole = mean.shape == std.shape == (channels,) and np.isfinite([mean, std]).all()
    if not is_whole or (std <= 0).any():
        raise ConfigError(expected)
    return Scaler(mean, std)

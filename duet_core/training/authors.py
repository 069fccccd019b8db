"""Importing weights that were trained with the DUET authors' code."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from duet_core.config import (
    ModelConfig,
    SettingsSource,
    TrainConfig,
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
from duet_core.logs import log
from duet_core.table_options import TableOptions
from duet_core.tables import Source, read_table, windows_in
from duet_core.training.checkpoint import (
    Checkpoint,
    check_weights,
    is_ours,
    keep_for_parity,
    load_tensors,
)
from duet_core.training.dataset import fit_scaler, schema_of

# SettingsSource that change the forecast and leave no trace in the shapes.
_UNSEEN = ("heads", "top_k", "moving_average", "channel_independent", "activation", "scale")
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


def import_checkpoint(
    path: PathLike,
    *,
    config: SettingsSource | None = None,
    data: Source | None = None,
    split: Shares | None = None,
    rows: int | None = None,
    scaler: Mapping[str, Sequence[float]] | PathLike | None = None,
    channels: Sequence[str] | None = None,
    table: TableOptions | None = None,
) -> Checkpoint:
    """Turn a file of the authors' weights into a checkpoint. Nothing is guessed."""
    state, embedded = _unwrap(load_tensors(path, str(path)), path)
    weights = _rename(state)
    model_config, train_config = _settings(weights, embedded, config)
    check_weights(weights, model_config)
    count = model_config.channels

    if not train_config.scale and scaler is not None:
        raise ConfigError("the config has norm false, so the model used no scaler: drop --scaler")
    if train_config.scale and scaler is None and (data is None or split is None):
        raise ConfigError(
            "the model was trained on scaled data, and its file holds no scaler. Give the values "
            "with --scaler S.json, or the training table with --data and the --split (and "
            "--rows) that training used"
        )
    schema = Schema.unnamed(count)
    if channels is not None:
        names = tuple(clean_name(name) for name in channels)
        if len(names) != count or len(set(names) - {""}) != count:
            raise ConfigError(f"--channels needs {count} different names, got {list(names)}")
        schema = Schema(channels=names)
    checkpoint = Checkpoint(
        config=model_config,
        training=train_config,
        weights=weights,
        scaler=Scaler.identity(count) if scaler is None else _read_scaler(scaler, count),
        schema=msgspec.structs.replace(schema, split=Split().changed(split, rows)),
    )
    if data is None:
        return checkpoint

    loaded = read_table(data, table, schema)
    loaded.check_rows(rows)
    parts = checkpoint.schema.split
    checkpoint = replace(
        checkpoint, schema=schema_of(loaded, parts, None), permissions=permissions(data)
    )
    if train_config.scale and scaler is None:
        checkpoint = replace(checkpoint, scaler=fit_scaler(loaded, parts))
    # Without the split, no row is known to be held out: fit for parity, not for intervals.
    part: Part = "all" if split is None else "validation"
    windows = windows_in(loaded, model_config.lookback, model_config.horizon, parts, part)
    if len(windows) and split is not None:
        return checkpoint.calibrated(windows, note=True)
    return replace(checkpoint, validation=keep_for_parity(windows)) if len(windows) else checkpoint


def _unwrap(content: Any, path: PathLike) -> tuple[dict[str, Tensor], Mapping[str, Any] | None]:
    if is_ours(content):
        raise ConfigError(f"{path} is a duet-export checkpoint already, and needs no import")
    if not isinstance(content, Mapping):
        raise ModelFileError(f"{path} holds a {type(content).__name__}, not a state dict")

    def inner(*keys: str) -> Any:
        return next((content[key] for key in keys if isinstance(content.get(key), Mapping)), None)

    found = inner("state_dict", "model_state_dict", "model") or content
    state = {
        re.sub(r"^(module\.)+", "", str(key)): value
        for key, value in found.items()
        if isinstance(value, Tensor)
    }
    if any("channel_transformer.layers." in key for key in state):
        raise ModelFileError(
            f"{path} comes from BasicTS, whose DUET masks with minus infinity and so computes "
            "another function. Retrain with duet-export train"
        )
    if "mask_generator.A" not in state:
        raise ModelFileError(f"{path} holds no DUET weights: 'mask_generator.A' is absent")
    return state, inner("config", "config_dict")


def our_key(key: str) -> str:
    """Translate the name of one of the authors' weights into ours."""
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _rename(state: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {
        our_key(key): (value.squeeze(-1) if value.ndim == 3 else value).detach().float().clone()
        for key, value in state.items()
        if key not in ("cluster.mean", "cluster.std")  # the constants 0 and 1
    }
    if "router.mix" not in weights:
        log.warning("no cluster.W_h: trained before 10 January 2025, when only diag(A) acted")
        weights["mask.metric"] = weights["mask.metric"].diag().diag()
        weights["router.mix"] = torch.eye(_count(weights, "experts."))
    return weights


def _count(weights: dict[str, Tensor], prefix: str) -> int:
    return len({key[len(prefix) :].split(".")[0] for key in weights if key.startswith(prefix)})


def _settings(
    weights: dict[str, Tensor], embedded: Mapping[str, Any] | None, config: SettingsSource | None
) -> tuple[ModelConfig, TrainConfig]:
    if config is None and embedded is None:
        raise ConfigError(
            "these are weights from the DUET authors' code, whose shapes do not reveal n_heads, "
            "k, moving_avg, CI, activation or norm. Pass the run's hyper-parameters with --config"
        )
    try:
        seen = {
            "lookback": weights["router.score.0.weight"].shape[1],
            "router_width": weights["router.score.0.weight"].shape[0],
            "horizon": weights["head.weight"].shape[0],
            "width": weights["head.weight"].shape[1],
            "channels": weights["revin.gain"].shape[0],
            "ff_width": weights["transformer.layers.0.expand.weight"].shape[0],
            "layers": _count(weights, "transformer.layers."),
            "experts": _count(weights, "experts."),
        }
    except (KeyError, IndexError) as error:
        raise ModelFileError(f"the DUET weights are incomplete: {error}") from error

    inside, outside = _as_they_read(embedded), _as_they_read(config)
    for name in _UNSEEN:
        if name in inside and outside.get(name, inside[name]) != inside[name]:
            raise ConfigError(
                f"{spelled(name)} is {outside[name]} in --config, and {inside[name]} in the file"
            )
    given = inside | outside
    for name, size in seen.items():
        if str(given.get(name, size)) not in (str(size), str(float(size))):
            raise ConfigError(
                f"the config has {spelled(name)} = {given[name]}, and the weights have {size}"
            )
    configs = resolve(given | seen, "authors")
    if left := [name for name in _UNSEEN if name not in given]:
        defaults = as_settings(*configs)
        taken = ", ".join(f"{spelled(name)} = {defaults[name]}" for name in left)
        log.warning("not in the config, so left to the authors' defaults: %s", taken)
    return configs


def _as_they_read(source: SettingsSource | None) -> dict[str, Any]:
    """In the authors' code, any other spelling of these two means GELU and Huber."""
    settings = read_settings(source)
    if settings.get("activation", "gelu") not in ("relu", "gelu"):
        log.warning("activation %r ran as GELU in the authors' code", settings["activation"])
        settings["activation"] = "gelu"
    if settings.get("loss", "MAE") not in ("MAE", "MSE"):
        settings["loss"] = "huber"
    return settings


def _read_scaler(source: Mapping[str, Any] | PathLike, channels: int) -> Scaler:
    values = source if isinstance(source, Mapping) else read_json_object(source)
    expected = f'the scaler needs "mean" and "std", each {channels} finite numbers, std above 0'
    try:
        mean, std = (np.array(values[key], np.float64) for key in ("mean", "std"))
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(expected) from error
    is_whole = mean.shape == std.shape == (channels,) and np.isfinite([mean, std]).all()
    if not is_whole or (std <= 0).any():
        raise ConfigError(expected)
    return Scaler(mean, std)

"""A model's sizes and constants, as the macros that the C source is written in."""

from collections.abc import Mapping

from duet_core.config import ModelConfig
from duet_core.errors import ConfigError
from duet_core.model import constants
from duet_export.formats.metadata import Metadata
from duet_export.graph.folding import score_lift
from duet_export.native import literals
from duet_export.native.literals import padded

# Past these, ONNX Runtime is near the machine's limit already.
MOST_WEIGHTS, MOST_CHANNELS = 5_000_000, 64
_ROWS_TOGETHER = 24  # which share each pass over the weights


def check_size(config: ModelConfig) -> None:
    """Refuse a model that is too large to gain from being compiled."""
    if config.parameters > MOST_WEIGHTS or config.channels > MOST_CHANNELS:
        raise ConfigError(
            f"native compiles models of up to {MOST_WEIGHTS:,} weights and {MOST_CHANNELS} "
            f"channels, and this one has {config.parameters:,} and {config.channels}. ONNX Runtime "
            "is as fast on larger ones: use duet-export onnx"
        )


def _windows(config: ModelConfig) -> int:
    return max(_ROWS_TOGETHER // config.channels, 1)


def _scratch_bytes(metadata: Metadata) -> int:
    """Return a bound on the size of `Scratch`, which the compiler checks."""
    config = metadata.model
    steps = config.lookback + config.horizon if config.known_levels else 1
    ahead = config.horizon if config.known_levels else 1
    of_rows = [config.lookback] * 2 + [config.bins] * 4 + [config.width] * 5 + [steps] * 3
    of_rows += [config.router_width, config.experts, config.ff_width, config.channels, 16]
    of_rows += [config.horizon, config.horizon * max(config.gap_rows, 1)]
    of_steps = [config.known_width] * 2 + [len(config.known_levels) + 1]
    of_steps += [max(2 * config.channels, 1 + config.gap_rows)]
    floats = _windows(config) * config.channels * sum(map(padded, of_rows))
    floats += _windows(config) * ahead * padded(config.known_width)
    floats += steps * sum(map(padded, of_steps)) + config.channels * padded(config.channels)
    floats += metadata.signature.stacked_shape[0] * config.horizon * config.channels
    doubles = config.lookback + (config.channels + 1) * (config.bins + config.channels)
    return 4 * padded(floats + 2 * doubles) + 256


def _macros(values: Mapping[str, float | str]) -> str:
    spelled = {
        k: one if isinstance(one, str) else literals.number(one) for k, one in values.items()
    }
    return "\n".join(f"#define {name} {value}" for name, value in spelled.items())


def public_sizes(metadata: Metadata) -> str:
    """Return the header's macros."""
    config = metadata.model
    sizes = {
        "LOOKBACK": config.lookback,
        "HORIZON": config.horizon,
        "CHANNELS": config.channels,
        "KNOWN": len(config.known_levels),
        "QUANTILES": len(config.quantiles),
        "SUM_QUANTILES": len(config.quantiles) * config.sums,
        "LEVELS": len(metadata.levels),
        "SCRATCH_BYTES": _scratch_bytes(metadata),
    }
    return _macros({f"DUET_{name}": size for name, size in sizes.items()})


def private_sizes(metadata: Metadata) -> str:
    """Return the macros and the small tables that the kernel is compiled with."""
    config = metadata.model
    settings = ["lookback", "horizon", "channels", "width", "ff_width", "heads", "experts", "top_k"]
    settings += ["router_width", "channel_independent", "known_width", "known_level", "gap_rows"]
    settings += ["window_units", "non_negative", "threshold"]
    in_float32 = {
        "VARIANCE_EPSILON": constants.VARIANCE_EPSILON,
        "GATE_EPSILON": constants.GATE_EPSILON,
        "NORM_EPSILON": constants.NORM_EPSILON,
        "LEVEL_REACH": constants.LEVEL_REACH,
        "SCORE_LIFT": score_lift(config),
        "INTERVAL_FLOOR": metadata.intervals.floor if metadata.intervals else 0,
    }
    macros: dict[str, float | str] = {
        **{name.upper(): getattr(config, name) for name in settings},
        "WINDOWS": _windows(config),
        "LAYERS": config.layers * config.has_layers,
        "GELU": config.activation == "gelu",
        "KNOWN": len(config.known_levels),
        "QUANTILES": len(config.quantiles),
        "LEVELS": len(metadata.levels),
        "DISTANCE_EPSILON": constants.DISTANCE_EPSILON,
        "DISTANCE_FLOOR": metadata.distance_floor or 0.0,
        "MAX_PROBABILITY": constants.MAX_PROBABILITY,
        **{name: f"{float(value)!r}f" for name, value in in_float32.items()},
    }
    categories = literals.array("const int CATEGORIES", map(str, config.known_levels))
    return f"{_macros(macros)}\n{categories}"

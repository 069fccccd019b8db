"""A model as two C files: the package's own source, with the sizes and the weights filled in."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from duet_core.config import ModelConfig, as_settings
from duet_core.errors import ConfigError
from duet_core.model import constants, lags
from duet_export.formats.metadata import Metadata
from duet_export.graph.folding import score_lift
from duet_export.graph.weights import Weights
from duet_export.native.weights import STRIP, Blob, array, padded, parities, write_constants

_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_PREFIX = re.compile(r"\b(duet|DUET)(?=_|\.[ch]\b)")
# Past these, ONNX Runtime is near the machine's limit already.
MOST_WEIGHTS, MOST_CHANNELS = 50_000_000, 64
_BYTES, _ALIGNMENT = {"float": 4, "double": 8, "bool": 1, "Moments": 48}, 64
_OF_THE_MASK = ("THRESHOLD", "DISTANCE_EPSILON", "DISTANCE_FLOOR", "MAX_PROBABILITY")
_PACKED = {"fp32": 1, "fp16": 2, "int8": 4}
_ROWS_TOGETHER = 24  # which share each pass over the weights


@dataclass(frozen=True)
class CSource:
    """The text of `PREFIX.h` and of `PREFIX.c`."""

    prefix: str
    header: str
    code: str
    packed: int  # weights in a word
    blob: bytes  # which the code includes as blob.bin, if it is linked


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that cannot start a name in C."""
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise ConfigError(
            f"--prefix takes a letter, then letters, digits and underscores; got {prefix!r}"
        )


def write_source(weights: Weights, metadata: Metadata, linked: bool = False) -> CSource:
    """Join the package's C files into one, around this model's sizes and weights."""
    assert metadata.library is not None
    prefix = metadata.library.prefix

    def renamed(text: str) -> str:
        return _PREFIX.sub(lambda found: prefix if found[1].islower() else prefix.upper(), text)

    members, constants_text = write_constants(blob := Blob(), weights, metadata)
    # The constants hold the user's own names, so they are never searched or renamed.
    written = {
        "duet.h": f'#include "{prefix}.h"',
        "public_sizes.h": _macros(_public_sizes(metadata), f"{prefix.upper()}_"),
        "sizes.h": private_sizes(metadata, weights),
        "weight_members.h": members,
        "scratch_members.h": _scratch(metadata)[0],
        "weights.h": blob.definition(f"{prefix}_blob" if linked else None) + "\n" + constants_text,
    }

    def expanded(name: str) -> str:
        text = resources.files(__package__).joinpath("c", name).read_text("utf-8")
        parts = _INCLUDE.split(text)  # text, and the name of a file to include, in turn
        return "".join(
            (written.get(part) or "\n" + expanded(part)) if index % 2 else renamed(part)
            for index, part in enumerate(parts)
        )

    packed = _PACKED[metadata.precision]
    return CSource(prefix, expanded("duet.h"), expanded("duet.c"), packed, blob.content * linked)


def check_size(config: ModelConfig) -> None:
    """Refuse a model that is too large to gain from being compiled."""
    if config.parameters > MOST_WEIGHTS or (config.body and config.channels > MOST_CHANNELS):
        raise ConfigError(
            f"native compiles models of up to {MOST_WEIGHTS:,} weights and {MOST_CHANNELS} "
            f"channels, and this one has {config.parameters:,} and {config.channels}. ONNX Runtime "
            "is as fast on larger ones: use duet-export onnx"
        )


def _windows(config: ModelConfig) -> int:
    return max(_ROWS_TOGETHER // config.channels, 1)


def _buffers(metadata: Metadata) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield the C type, the names and the shape of the buffers that make up `Scratch`."""
    config, windows = metadata.model, _windows(metadata.model)
    channels, known_row = config.channels, padded(config.known_width)
    rows = windows * channels
    # C has no empty arrays, so a model without known values keeps one step of their buffers.
    steps = config.lookback + config.horizon if config.cardinalities else 1
    ahead = config.horizon if config.cardinalities else 1
    table = lags.tables_of(config)
    cycles, columns = table.of_levels.shape if config.is_seasonal else (1, 1)
    room = 4 * STRIP  # for the vectors that reach past an end
    yield "float", "stretched twice", (2 * cycles * table.cycle + room,)
    yield "float", "residuals", (len(table.across_cycles.weights), table.across_cycles.rows + room)
    yield "float", "step_experts", (constants.STEP_WIDTH, config.horizon + room)
    of_a_row = {
        "series normalised gathered": config.lookback,
        "router_hidden": config.router_width,
        "gates": config.experts,
        "folded": (config.lookback + 1) // 2 // parities(config),
        "spectra projected": config.bins,
        "tokens update query key value": config.width,
        "hidden": config.ff_width,
        "steps": config.horizon,
        "increments": max(config.increments, 1) * config.horizon,
        "summary thought settled": constants.WINDOW_WIDTH,
        "steering": 4 * constants.STEP_WIDTH + lags.WINDOW_EXPERTS + 1,
        "window_experts": lags.WINDOW_EXPERTS + 1,
        "carried": constants.STEP_WIDTH,
        "levels": cycles,
        "of_levels": columns,
        "shift raw_log_scale factor": steps,
    }
    yield from (("float", names, (rows, padded(size))) for names, size in of_a_row.items())
    yield "float", "waves", (4, rows, padded(padded(config.bins) // parities(config)))
    pairs = channels if config.has_mask else 1
    yield "float", "scores", (pairs, padded(pairs))
    yield "float", "narrow", (rows * padded(max(of_a_row.values())) if metadata.limits else 1,)
    yield "float", "by_step", (windows, ahead, known_row)
    yield "float", "known_in", (steps, padded(len(config.cardinalities) or 1))
    yield "float", "known_first known_hidden", (steps, known_row)
    yield "float", "known_out", (steps * padded(max(2 * channels, 1 + config.increments)),)
    yield "float", "test_outputs", (math.prod(metadata.signature.stacked_shape),)
    yield "double", "exact_series exact_spectrum", (config.lookback,)
    yield "double", "exact_projected", (pairs, config.bins)
    yield "double", "distances", (pairs, pairs)
    yield "double", "lengths", (channels,)
    yield "Moments", "moments", (rows,)
    yield "bool", "attends", (rows, pairs)


def _scratch(metadata: Metadata) -> tuple[str, int]:
    """Return the members of `Scratch`, and its bytes with room to align it."""
    members, size = [], _ALIGNMENT
    for kind, names, shape in _buffers(metadata):
        for name in names.split():
            axes = "".join(f"[{length}]" for length in shape)
            members.append(f"    _Alignas({_ALIGNMENT}) {kind} {name}{axes};")
            size += math.ceil(_BYTES[kind] * math.prod(shape) / _ALIGNMENT) * _ALIGNMENT
    return "\n".join(members), size


def _macros(values: Mapping[str, float], prefix: str = "") -> str:
    """Numbers are floats, apart from those of the mask, whose doubtful cases are run in double."""
    lines = []
    for name, value in values.items():
        suffix = "f" if isinstance(value, float) and name not in _OF_THE_MASK else ""
        lines.append(f"#define {prefix}{name} {value + 0}{suffix}")  # a flag becomes 0 or 1
    return "\n".join(lines)


def _public_sizes(metadata: Metadata) -> dict[str, int]:
    config = metadata.model
    return {
        "LOOKBACK": config.lookback,
        "HORIZON": config.horizon,
        "CHANNELS": config.channels,
        "KNOWN": len(config.cardinalities),
        "QUANTILES": len(config.quantiles),
        "SUM_QUANTILES": len(config.quantiles) * config.sums,
        "LEVELS": len(metadata.levels),
        "SCRATCH_BYTES": _scratch(metadata)[1],
    }


def private_sizes(metadata: Metadata, weights: Weights) -> str:
    """Return the macros and the small tables that the kernel is compiled with."""
    config, table = metadata.model, lags.tables_of(metadata.model)
    named = vars(constants) | vars(lags) | {k.upper(): v for k, v in as_settings(config).items()}
    macros = {k: v for k, v in named.items() if k[0].isupper() and isinstance(v, int | float)}
    macros |= _public_sizes(metadata) | {
        "SCORE_LIFT": score_lift(config),
        "INTERVAL_FLOOR": metadata.intervals.floor if metadata.intervals else 0.0,
        "PACKED": _PACKED[metadata.precision],
        "SEASONAL": config.is_seasonal,
        "MASK": config.has_mask,
        "CYCLE": table.cycle,
        "CYCLES": len(table.of_levels),
        "SCORED": table.within_cycle.rows,
        "RESIDUALS": table.across_cycles.rows,
        "INCREMENTS": config.increments,
        "WINDOWS": _windows(config),
        "LAYERS": config.layers * config.has_layers,
        "GELU": config.activation == "gelu",
        "PARITIES": parities(config),
    }
    arrays: dict[str, Any] = {
        "CATEGORIES": config.cardinalities,
        "CLIPPED": map(int, config.clipped),
        "STRETCH": table.stretch[: -config.lookback],
        "ACROSS_LAGS": table.across_cycles.lags,
        "WITHIN_LAGS": table.within_cycle.lags,
    }
    tables = [array(f"const int {name}", items) for name, items in arrays.items()]
    for name in ("across_cycles", "within_cycle"):  # here, so that their zeros cost nothing
        own = weights.get(f"reader.{name}", getattr(table, name).weights)
        tables.append(array(f"const float {name.upper()}", own.ravel().tolist()))
    return "\n".join([_macros(macros), *tables])

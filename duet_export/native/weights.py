"""A model's constants as C: the table of weights as a struct, and the self-test's data."""

from collections.abc import Container, Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from duet_core.config import ModelConfig
from duet_core.data.arrays import HISTORY, KNOWN, Floats, interval_quantiles
from duet_core.data.bands import interpolation
from duet_core.data.calendar import CALENDAR_NAMES, MOST_COUNTED
from duet_core.data.schema import Schema
from duet_core.model.lags import tables_of
from duet_export.formats.metadata import Metadata, WorkedCase, allowed_error
from duet_export.graph.folding import half_fourier, inverse_gain, quantile_mix
from duet_export.graph.precision import InputStatistics, quantize
from duet_export.graph.weights import Entry, Weights, bias_of, weight_table

STRIP = 16  # floats, as in model.h
_LINE_BYTES = 24
_FLOATS = "const float *{}"
_PARTICULAR = {
    **dict.fromkeys(("mean", "std", "circle"), "const double *{}"),
    **dict.fromkeys(("inverse_gain", "quantile_mix", "bounds"), _FLOATS),
    **dict.fromkeys(("known_mean", "known_inverse_std", "known_categories"), _FLOATS),
    **dict.fromkeys(("term_starts", "term_places"), "const int *{}"),
    "reader_of_phases": _FLOATS,
    "known_numbers": "Dense {}",
    "fourier": "Dense {}[2 * PARITIES]",
    "experts": "Dense {}[EXPERTS]",
}


def padded(count: int) -> int:
    return -(-count // STRIP) * STRIP


def parities(config: ModelConfig) -> int:
    """Return 2 if the spectrum's even and odd bins are computed apart, and 1 otherwise."""
    return 2 if config.lookback % 4 == 0 else 1


def _padded_rows(matrix: Floats) -> Floats:
    return np.pad(matrix, [(0, 0), (0, padded(matrix.shape[1]) - matrix.shape[1])])


def text(value: str) -> str:
    """Spell any text as a string. Whatever could end it, or start a trigraph, is escaped."""
    spelled = [
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in value.encode()
    ]
    lines = ("".join(spelled[at : at + 80]) for at in range(0, max(len(spelled), 1), 80))
    return "\n    ".join(f'"{line}"' for line in lines)


def array(declaration: str, items: Iterable[object]) -> str:
    """Define a constant array. An empty one gets a zero, since C has no empty arrays."""
    return f"__attribute__((unused)) static {declaration}[] = {braced(items)};"


def braced(items: Iterable[object]) -> str:
    """Spell the initialiser of an array or a struct."""
    return f"{{{', '.join(map(str, items)) or '0'}}}"


class Blob:
    """Collects arrays into one aligned constant, and names the place of each."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = 0

    def floats(self, values: ArrayLike) -> str:
        """Store float32 values, padded with zeros to whole strips, and return their address."""
        return f"blob.floats + {self._add(np.asarray(values, '<f4')) // 4}"

    def doubles(self, values: ArrayLike) -> str:
        return f"blob.doubles + {self._add(np.asarray(values, '<f8')) // 8}"

    def ints(self, values: ArrayLike) -> str:
        return f"blob.ints + {self._add(np.asarray(values, '<i4')) // 4}"

    def rows(self, matrix: Floats) -> str:
        """Store a matrix, with each row padded to whole strips."""
        return self.floats(_padded_rows(np.atleast_2d(matrix)))

    def dense(self, weight: Floats, bias: Floats | None = None, steps: Floats | None = None) -> str:
        """Store a dense layer strip by strip, and return its `Dense` struct.

        A `weight` of fp16 or int8 counts in each output's `steps`.
        """
        (inputs, outputs), packed = weight.shape, 4 // weight.itemsize if steps is not None else 1
        whole = np.pad(_padded_rows(weight), [(0, -inputs % packed), (0, 0)])
        strips = whole.reshape(-1, packed, padded(outputs) // STRIP, STRIP).transpose(2, 0, 3, 1)
        words = strips if steps is None else np.ascontiguousarray(strips).view("<f4")
        places = map(self.floats, (words, np.zeros(outputs) if bias is None else bias))
        scales = (
            "NULL" if steps is None else self.rows(np.stack([steps, weight.sum(0, np.float32)]))
        )
        return braced([*places, inputs, outputs, scales])

    def _add(self, values: Any) -> int:
        start, size = self._size, 4 * padded(max(values.nbytes // 4, 1))
        self._parts.append(values.tobytes().ljust(size, b"\0"))
        self._size += size
        return start

    @property
    def content(self) -> bytes:
        return b"".join(self._parts)

    def definition(self, linked: str | None) -> str:
        """Define the constant by its bytes, or as the file blob.bin under a `linked` name."""
        size = self._size + -self._size % _LINE_BYTES
        members = f"_Alignas(64) char bytes[{size + 1}]; float floats[{size // 4}];"
        members += f" double doubles[{size // 8}]; int ints[{size // 4}];"
        union = f"const union {{ {members} }} blob"
        if linked:
            lines = f'.pushsection .rodata\n.balign 64\n{linked}: .incbin "blob.bin"\n.popsection'
            return f"__asm__({text(lines)});\nINTERNAL extern {union} __asm__({text(linked)});"
        escapes = np.array([f"\\{byte:03o}" for byte in range(256)], "S4")
        content = np.frombuffer(self.content.ljust(size, b"\0"), np.uint8)
        strings = b'"\n"'.join(escapes[content].view(f"S{4 * _LINE_BYTES}").tolist()).decode()
        return f'static {union} = {{\n"{strings}"}};'


class _Member(NamedTuple):
    """One member of the struct `Weights`, and where its values lie in the blob."""

    declaration: str
    value: str | list[str] | None  # a list for an array; None if the model lacks it


def write_constants(blob: Blob, weights: Weights, metadata: Metadata) -> tuple[str, str]:
    """Return the C text of the struct's members, and of all that a model holds but its `blob`."""
    members = _particular(blob, weights, metadata)
    for entry in weight_table(metadata.model):
        members = _from_table(blob, weights, entry, members) | members
    values = [
        f"    .{name} = {one if isinstance(one, str) else braced(one)},\n"
        for name, (_, one) in members.items()
        if one
    ]
    of_test = _self_test(blob, metadata)
    parts = [
        f"const Weights WEIGHTS = {{\n{''.join(values)}}};",
        *of_test,
        *_known_values(metadata.table),
        *_worked_case(metadata.table, metadata.self_test.worked_case),
        f"static const char METADATA[] = {text(msgspec.json.encode(metadata).decode())};",
    ]
    declared = (f"    {kind.format(name)};" for name, (kind, _) in members.items())
    return "\n".join(declared), "\n".join(parts)


def narrowed(
    weights: Weights, statistics: Mapping[str, InputStatistics], precision: str
) -> Weights:
    """Replace the weights of these layers by fp16 or int8, with each output's step beside them."""
    narrow: dict[str, Any] = dict(weights)
    for name, inputs in ((f"{layer}.weight", one) for layer, one in statistics.items()):
        steps = np.maximum(np.abs(weights[name]).max(0), 1e-20) / 2**14
        narrow[name], narrow[f"{name}.steps"] = (weights[name] / steps).astype("<f2"), steps
        if precision == "int8":
            _, _, narrow[name], narrow[f"{name}.steps"] = quantize(weights[name], inputs, False)
    return narrow


def _from_table(
    blob: Blob, weights: Weights, entry: Entry, written: Container[str]
) -> dict[str, _Member]:
    """`layer{}.query.weight` becomes `layer_query[LAYERS]`. Other matrices lie by their columns."""
    name = entry.name.removesuffix(".weight").replace("{}", "").replace(".", "_")
    if name in written:
        return {}
    if entry.rows:
        dense = [
            blob.dense(weights[one], weights.get(bias_of(one)), weights.get(f"{one}.steps"))
            for one in entry.names
        ]
        found = {name: ("Dense {}", dense)}
    else:
        found = {name: (_FLOATS, [blob.rows(weights[one].T) for one in entry.names])}
        if entry.biased:
            biases = [blob.floats(weights[bias_of(one)]) for one in entry.names]
            found[f"{name}_bias"] = _FLOATS, biases
    if "{}" in entry.name:
        return {key: _Member(kind + "[SOME(LAYERS)]", own) for key, (kind, own) in found.items()}
    return {key: _Member(kind, own[0] if own else None) for key, (kind, own) in found.items()}


def _particular(blob: Blob, weights: Weights, metadata: Metadata) -> dict[str, _Member]:
    """Return the constants that only C needs, and the weights that it reads in another way."""
    config, scaler, steps = metadata.model, metadata.scaling, metadata.model.lookback
    values: dict[str, Any] = {"mean": blob.doubles(scaler.mean), "std": blob.doubles(scaler.std)}
    if config.body:
        each = np.split(weights["experts.weight"], config.experts, 1)
        scales = weights.get("experts.weight.steps")
        units = [None] * config.experts if scales is None else np.split(scales, config.experts)
        values["experts"] = list(map(blob.dense, each, weights["experts.offsets"], units))
        values["inverse_gain"] = blob.floats(inverse_gain(weights))
    if config.is_seasonal:  # few of a step's sources enter any one expert, so they are listed
        table, by_expert = tables_of(config), weights["reader.of_phases"].T
        (expert, source), cycle = np.nonzero(by_expert), table.cycle
        values["term_starts"] = blob.ints(np.searchsorted(expert, range(len(by_expert) + 1)))
        places = table.phase_starts + table.phase_starts // cycle * cycle  # with each cycle twice
        values["term_places"] = blob.ints(places[source])
        values["reader_of_phases"] = blob.floats(by_expert[expert, source])
    if config.has_mask:
        count = parities(config)
        waves = [_padded_rows(one[: len(one) // count]) for one in half_fourier(steps)]
        values["fourier"] = [blob.dense(one[:, at::count]) for at in range(count) for one in waves]
        angles = 2 * np.pi * np.arange(steps) / steps
        values["circle"] = blob.doubles(np.stack([np.cos(angles), np.sin(angles)], 1))
    if scaler.known is not None:
        values["known_mean"] = blob.floats(scaler.known.mean)
        values["known_inverse_std"] = blob.floats(1 / scaler.known.std)
        categories = weights["known.categories.weight"]  # whose last row every valid step adds
        numbers = weights["known.numbers.weight"] * np.equal(config.cardinalities, 0)[:, None]
        bias = weights["known.numbers.bias"] + categories[-1]
        values["known_numbers"] = blob.dense(numbers, bias)
        values["known_categories"] = blob.rows(categories[:-1])
    if config.quantiles:
        values["quantile_mix"] = blob.floats(quantile_mix(config, metadata.calibration))
    if metadata.levels and config.quantiles:
        quantile_levels = interval_quantiles(metadata.levels)
        lower_then_upper = quantile_levels[::2] + quantile_levels[1::2]
        values["bounds"] = blob.floats(interpolation(config.quantiles, lower_then_upper))
    elif metadata.levels:
        values["bounds"] = blob.floats(metadata.half_widths())
    return {name: _Member(kind, values.get(name)) for name, kind in _PARTICULAR.items()}


def _self_test(blob: Blob, metadata: Metadata) -> list[str]:
    test, config, scaler = metadata.self_test, metadata.model, metadata.scaling
    inputs, expected = test.inputs(), test.expected
    # The stored test has running means, and the library gives running totals.
    which, step = np.divmod(test.steps, config.horizon)
    count = np.where(which > len(config.quantiles), step + 1, 1)[:, None]
    allowed = metadata.limits.max_rms if metadata.limits else allowed_error(expected, scaler)
    arrays = {
        "HISTORY": inputs[HISTORY],
        "FEATURES": inputs.get(KNOWN, np.zeros(0)),
        "EXPECTED": expected * count,
        "ALLOWED": np.broadcast_to(allowed * scaler.std * count, expected.shape),
    }
    return [
        f"#define TEST_WINDOWS {len(expected)}\n#define TEST_CELLS {expected[0].size}",
        array("const int TEST_STEPS", test.steps),
        *(f"static const float *const TEST_{k} = {blob.floats(one)};" for k, one in arrays.items()),
    ]


def _known_values(schema: Schema) -> list[str]:
    known, listed = schema.known, schema.holidays
    names = (text(str(name)) for one in known for name in one.categories)
    of_calendar = (
        CALENDAR_NAMES.index(one.name) if one.kind == "calendar" else -1 for one in known
    )
    days = listed.days.tolist() if listed else []
    numbers = {
        "HOLIDAY_COUNT": len(days),
        "MOST_HOLIDAYS": MOST_COUNTED,
        "FIRST_HOLIDAY_YEAR": listed.first_year if listed else 0,
        "LAST_HOLIDAY_YEAR": listed.last_year if listed else 0,
        "HOLIDAY_SPAN": listed.span if listed else 0,
        "WEEKEND": sum(1 << day for day in listed.weekend) if listed else 0,
    }
    return [
        *(f"#define {name} {value}" for name, value in numbers.items()),
        array("const char *const KNOWN_NAMES", (text(one.name) for one in known)),
        array("const char *const CATEGORY_NAMES", names),
        array("const int CALENDAR_VALUE", of_calendar),
        array("const int HOLIDAYS", days),
    ]


def _worked_case(schema: Schema, case: WorkedCase | None) -> list[str]:
    case = case or WorkedCase(times=[], local_times=[], columns={}, known=[])
    times = (datetime.fromisoformat(time).timetuple()[:5] for time in case.local_times)
    texts = (
        text(str(case.columns[one.name][row])) if one.kind == "category" else "NULL"
        for row in range(len(case.times))
        for one in schema.known
    )
    return [
        f"#define CASE_ROWS {len(case.times)}",
        array("const int CASE_TIMES", (str(part) for time in times for part in time)),
        array("const char *const CASE_TEXTS", texts),
        array("const float CASE_ENCODED", (repr(one) for row in case.known for one in row)),
    ]

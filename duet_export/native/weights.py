"""Folded weights, and the data of the helpers and the self-test, as C constants."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import msgspec
import numpy as np

from duet_core.data import calendar, holidays
from duet_core.data.arrays import Floats
from duet_core.data.forecast import interval_quantiles
from duet_core.data.quantiles import interpolation
from duet_core.data.schema import Schema
from duet_core.data.tensors import HISTORY, KNOWN
from duet_export.formats.metadata import Metadata
from duet_export.formats.selftest import WorkedCase, allowed_error
from duet_export.graph.folding import half_fourier, quantile_mix
from duet_export.graph.weights import Affine, Covariates, Folded, Layer, Weight, gain_sign
from duet_export.native import literals
from duet_export.native.literals import STRIP, Blob, padded

Members = dict[str, Any]  # of a struct in model.h, by name


def write_constants(weights: Folded, metadata: Metadata) -> str:
    """Return the C text of everything that a model holds."""
    blob = Blob()
    members = _Packer(blob, metadata).model(weights)
    of_test = _self_test(blob, metadata)
    json = msgspec.json.encode(metadata).decode()
    parts = [
        blob.definition(),
        f"const Weights WEIGHTS = {literals.initialiser(members)};",
        *of_test,
        *_known_values(metadata.table),
        *_worked_case(metadata.table, metadata.self_test.worked_case),
        f"static const char METADATA[] = {literals.text(json)};",
    ]
    return "\n".join(parts)


def _padded_rows(matrix: Floats) -> Floats:
    return np.pad(matrix, [(0, 0), (0, padded(matrix.shape[1]) - matrix.shape[1])])


@dataclass(frozen=True)
class _Packer:
    """Lays weights out in the blob as the kernel reads them, and names the structs' members."""

    blob: Blob
    metadata: Metadata

    def dense(self, weight: Floats, bias: Floats | None = None) -> str:
        inputs, outputs = weight.shape
        strips = _padded_rows(weight).reshape(inputs, -1, STRIP).transpose(1, 0, 2)
        places = map(self.blob.floats, (strips, np.zeros(outputs) if bias is None else bias))
        return f"{{{', '.join(places)}, {inputs}, {outputs}}}"

    def affine(self, layer: Affine | None) -> str | None:
        if layer is None:
            return None
        return self.dense(layer.weight.values, layer.bias.values if layer.bias else None)

    def vector(self, weight: Weight | None) -> str | None:
        return self.blob.floats(weight.values) if weight else None

    def norm(self, layer: Affine) -> Members:
        return {"gain": self.vector(layer.weight), "shift": self.vector(layer.bias)}

    def model(self, weights: Folded) -> Members:
        config, scaler = self.metadata.model, self.metadata.scaling
        by_expert = np.split(weights.experts.weight.values, config.experts, 1)
        biases = weights.expert_offsets.values[: config.experts]
        members = {
            "mean": self.blob.doubles(scaler.mean),
            "std": self.blob.doubles(scaler.std),
            "gain": self.vector(weights.gain),
            "shift": self.vector(weights.shift),
            "inverse_gain": self.blob.floats(gain_sign(config) * weights.inverse_gain.values),
            "router_hidden": self.dense(weights.router_hidden.values),
            "router_logits": self.dense(weights.router_logits.values),
            "experts": list(map(self.dense, by_expert, biases)),
            "layers": list(map(self.layer, weights.layers)) or None,
            "head": self.affine(weights.head),
            "quantile_head": self.affine(weights.quantile_head),
            "known": weights.known and self.covariates(weights.known),
        }
        if units := weights.units:
            members |= {one.name: self.vector(getattr(units, one.name)) for one in fields(units)}
        return members | (self.mask(weights.metric) if weights.metric else {}) | self.outputs()

    def mask(self, metric: Weight) -> Members:
        steps = self.metadata.model.lookback
        cosines, sines = half_fourier(steps)
        angles = 2 * np.pi * np.arange(steps) / steps
        return {
            "cosines": self.dense(cosines),
            "sines": self.dense(sines),
            "metric": self.dense(metric.values),
            "circle": self.blob.doubles(np.stack([np.cos(angles), np.sin(angles)], 1)),
        }

    def layer(self, layer: Layer) -> Members:
        members = {
            "expand": self.affine(layer.expand),
            "contract": self.affine(layer.contract),
            "output_norm": self.norm(layer.output_norm),
        }
        if (attention := layer.attention) is None:
            return members
        products = ("query", "key", "value", "out")
        return members | {
            **{name: self.affine(getattr(attention, name)) for name in products},
            "row_weight": attention.row and self.vector(attention.row.weight),
            "row_bias": attention.row and self.vector(attention.row.bias),
            "attention_norm": self.norm(attention.norm),
        }

    def covariates(self, known: Covariates) -> Members:
        scaler, floats = self.metadata.scaling.known, self.blob.floats
        assert scaler is not None
        assert known.numbers.bias is not None
        is_number = np.equal(self.metadata.model.known_levels, 0)[:, None]
        categories = known.categories.weight.values  # whose last row is added at every valid step
        bias = known.numbers.bias.values + categories[-1]
        layers = ["mix", "effect", "of_step", "of_window", "of_now", "of_past", "deepen"]
        return {
            "mean": floats(scaler.mean),
            "inverse_std": floats(1 / scaler.std),
            "low": self.vector(known.low),
            "high": self.vector(known.high),
            "numbers": self.dense(known.numbers.weight.values * is_number, bias),
            "categories": floats(_padded_rows(categories[:-1])),
            **{name: self.affine(getattr(known, name)) for name in (*layers, "correction")},
            "step": floats(_padded_rows(known.step.values.T)),
            "channel": floats(_padded_rows(known.channel.values.T)),
        }

    def outputs(self) -> Members:
        metadata, config, floats = self.metadata, self.metadata.model, self.blob.floats
        members = {}
        if config.quantiles:
            members["quantile_mix"] = floats(quantile_mix(config, metadata.calibration))
        if metadata.levels and config.quantiles:
            shares = interval_quantiles(metadata.levels)
            members["between"] = floats(interpolation(config.quantiles, shares[::2] + shares[1::2]))
        elif metadata.levels:
            members["half_widths"] = floats(metadata.half_widths())
        return members


def _self_test(blob: Blob, metadata: Metadata) -> list[str]:
    test, config, scaler = metadata.self_test, metadata.model, metadata.scaling
    inputs, expected = test.inputs(), test.expected
    # The stored test has running means, and the library gives running totals.
    array, step = np.divmod(test.steps, config.horizon)
    count = np.where(array > len(config.quantiles), step + 1, 1)[:, None]
    arrays = {
        "HISTORY": inputs[HISTORY],
        "COVARIATES": inputs.get(KNOWN, np.zeros(0)),
        "EXPECTED": expected * count,
        "ALLOWED": allowed_error(expected, scaler) * scaler.std * count,
    }
    return [
        f"#define TEST_WINDOWS {len(expected)}\n#define TEST_CELLS {expected[0].size}",
        literals.array("const int TEST_STEPS", map(str, test.steps)),
        *(f"static const float *const TEST_{k} = {blob.floats(one)};" for k, one in arrays.items()),
    ]


def _known_values(schema: Schema) -> list[str]:
    known, listed = schema.known, schema.holidays
    names = (literals.text(str(name)) for one in known for name in one.categories)
    of_calendar = (
        calendar.NAMES.index(one.name) if one.kind == "calendar" else -1 for one in known
    )
    days = listed.days.tolist() if listed else []
    numbers = {
        "HOLIDAY_COUNT": len(days),
        "MOST_HOLIDAYS": holidays.MOST_COUNTED,
        "FIRST_HOLIDAY_YEAR": listed.first_year if listed else 0,
        "LAST_HOLIDAY_YEAR": listed.last_year if listed else 0,
        "HOLIDAY_SPAN": listed.span if listed else 0,
        "WEEKEND": sum(1 << day for day in listed.weekend) if listed else 0,
    }
    return [
        *(f"#define {name} {value}" for name, value in numbers.items()),
        literals.array("const char *const KNOWN_NAMES", (literals.text(one.name) for one in known)),
        literals.array("const char *const CATEGORY_NAMES", names),
        literals.array("const int CALENDAR_VALUE", map(str, of_calendar)),
        literals.array("const int HOLIDAYS", map(str, days)),
    ]


def _worked_case(schema: Schema, case: WorkedCase | None) -> list[str]:
    case = case or WorkedCase(times=[], local_times=[], columns={}, known=[])
    times = (datetime.fromisoformat(time).timetuple()[:5] for time in case.local_times)
    texts = (
        literals.text(str(case.columns[one.name][row])) if one.kind == "category" else "NULL"
        for row in range(len(case.times))
        for one in schema.known
    )
    return [
        f"#define CASE_ROWS {len(case.times)}",
        literals.array("const int CASE_TIMES", (str(part) for time in times for part in time)),
        literals.array("const char *const CASE_TEXTS", texts),
        literals.array(
            "const float CASE_ENCODED", (repr(one) for row in case.known for one in row)
        ),
    ]

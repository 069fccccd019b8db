"""What a model's file holds, and what the model decides and relies on in real windows."""

from typing import TYPE_CHECKING, Any, TypedDict

import msgspec
import numpy as np

from duet_core.config import as_settings
from duet_core.data.arrays import KNOWN, Forecast, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.logs import export_log
from duet_core.messages import option
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Scorer
from duet_core.table_options import TableOptions
from duet_export.backends.registry import checked_metadata, open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Metadata

if TYPE_CHECKING:
    from duet_core.tables import Source

# These keys of the metadata describe a written graph, so a checkpoint's report leaves them out.
_KEYS_OF_GRAPHS = (
    "written_by",
    "target",
    "distances",
    "split_distances",
    "in_float64",
    "levels",
    "self_test",
    "checksum",
)

# A traced module has these of DUET's settings alone, and none of the keys of DUET's channel mask.
_SETTINGS_OF_ANY_MODEL = ("lookback", "horizon", "channels")
_KEYS_OF_THE_MASK = ("distances", "split_distances", "distance_floor")

# Each window has a mask of channels x channels cells. All the masks together take at most 64 MB.
_MAX_MASK_CELLS = 2**26
_FEWEST_WINDOWS_DECIDED = 16
_MOST_WINDOWS_DECIDED = 4096  # That gives each share to within about a percent.

# The model runs once for each known value, on this many series: windows times channels.
_SERIES_SHUFFLED = 4096
_FEWEST_WINDOWS_SHUFFLED = 64

# Windows within a horizon of each other share their known values, so swapping those shows nothing.
# A table must have this many windows more than that.
_FEWEST_SPARE_WINDOWS = 8

# This stands in for an exact model's MAE of zero in a denominator.
_LEAST_MAE = 1e-30


class Decisions(TypedDict):
    """How often each expert was chosen, and how often each channel attended to each other one."""

    windows: int
    expert_share: list[float]  # This is the share of all series that each expert takes.
    expert_weight: list[float]  # This is each expert's mean gate.
    channels: list[str]
    attention: list[list[float]]  # [i][j] is the share of windows in which i attends to j.


class Importance(TypedDict):
    """The scaled MAE, and by how many percent it rises when a known value is another window's."""

    windows: int
    mae: float
    mae_increase: dict[str, float]
    learned: bool | None  # This tells if the model was trained on these windows. None is unknown.


def inspect_file(
    file: ModelFile, data: "Source | None", options: TableOptions | None
) -> dict[str, Any]:
    """Return a file's metadata. With `data`, add its `decisions` and known values' `importance`."""
    report: dict[str, Any] = {"file": file.name, "kind": file.kind, "bytes": len(file.content)}
    if file.kind == "checkpoint":
        metadata, contents = _checkpoint_contents(file)
    else:
        metadata = checked_metadata(file)
        contents = msgspec.to_builtins(metadata)
        contents["self_test"] = {"windows": len(metadata.required_self_test.windows)}
    report.update(contents)
    _drop_long_arrays(report)
    if metadata.module is not None:
        _drop_settings_of_duet(report)
    if data is not None:
        report.update(_findings(_as_graph(file), data, options))
    return report


def _checkpoint_contents(file: ModelFile) -> tuple[Metadata, dict[str, Any]]:
    """Return the metadata that an export would have, and what to show of it and of training."""
    checkpoint = file.checkpoint()
    from duet_export.reference.self_test import describe  # This needs PyTorch.

    metadata = describe(checkpoint)
    contents = msgspec.to_builtins(metadata)
    for key in _KEYS_OF_GRAPHS:
        del contents[key]
    contents["training"] = as_settings(checkpoint.training) | {
        "epochs_run": len(checkpoint.epochs),
        "kept_epoch": checkpoint.kept_epoch,
        "validation_loss": checkpoint.validation_loss,
        "resumable": checkpoint.resume is not None,
        "parity_windows": len(checkpoint.validation or ()),
    }
    return metadata, contents


def _drop_long_arrays(report: dict[str, Any]) -> None:
    """Leave out the packed arrays and the list of holidays, which nobody reads by eye."""
    if report["intervals"]:
        del report["intervals"]["quantiles"]
    if report["calibration"]:
        del report["calibration"]["factors"]
    if report["table"].get("holidays"):
        del report["table"]["holidays"]["dates"]


def _drop_settings_of_duet(report: dict[str, Any]) -> None:
    report["model"] = {name: report["model"][name] for name in _SETTINGS_OF_ANY_MODEL}
    for key in _KEYS_OF_THE_MASK:
        del report[key]


def _as_graph(file: ModelFile) -> ModelFile:
    """Return the model as an ONNX file, the one form whose inner tensors can be read."""
    if file.kind != "checkpoint" and file.metadata.module is not None:
        raise ConfigError(
            "a traced module's decisions are its own, and cannot be read from its graph; leave "
            f"out {option('data')}"
        )
    if file.kind == "onnx":
        return file
    if file.kind != "checkpoint":
        what = "an engine" if file.kind == "engine" else "a library"
        raise ConfigError(f"{what} hides its decisions; inspect its checkpoint or ONNX file")
    from duet_export.graph.writer import ungated_graph

    return ModelFile("onnx", ungated_graph(file.checkpoint()), file.path)


def _findings(graph: ModelFile, data: "Source", options: TableOptions | None) -> dict[str, Any]:
    """Run the model over a table, and return the parts of the report that come of that."""
    # These import pandas, which a look at the metadata alone does without.
    from duet_core.scoring.backtest import read_for
    from duet_core.scoring.leakage import windows_to_score
    from duet_export.workflows.pipeline import all_windows

    metadata = graph.metadata
    table = read_for(metadata.task, data, options)
    windows = all_windows(table, metadata)
    findings: dict[str, Any] = {"decisions": _decisions(graph, windows)}
    if not metadata.table.known:
        return findings
    if len(windows) < windows.horizon + _FEWEST_SPARE_WINDOWS:
        export_log.warning(
            "%d windows are too few and too alike to show what known values add", len(windows)
        )
        return findings
    scored, were_learned = windows_to_score(table, windows, metadata.table)
    findings["importance"] = _importance(graph, scored, were_learned)
    return findings


def _decisions(graph: ModelFile, windows: Windows) -> Decisions:
    from duet_export.runtime.explain import decisions

    affordable = _MAX_MASK_CELLS // graph.metadata.model.channels**2
    windows = windows.drawn(min(max(affordable, _FEWEST_WINDOWS_DECIDED), _MOST_WINDOWS_DECIDED))
    # The gates are [windows, channels, experts], and the masks [windows, channels, channels].
    gates, masks = decisions(graph, (batch.inputs() for batch in windows.batches()))
    return Decisions(
        windows=len(windows),
        expert_share=(gates > 0).mean(axis=(0, 1)).tolist(),
        expert_weight=gates.mean(axis=(0, 1)).tolist(),
        channels=list(graph.metadata.table.channels),
        attention=masks.mean(axis=0).tolist(),
    )


def _importance(graph: ModelFile, windows: Windows, learned: bool | None) -> Importance:
    """Score the model as it is, and then with each known value taken from another window."""
    schema = graph.metadata.table
    count = max(_SERIES_SHUFFLED // len(schema.channels), _FEWEST_WINDOWS_SHUFFLED)
    # The windows are drawn at random, since even spacing could lock on to one hour of the day.
    drawn = np.random.default_rng(0).permutation(len(windows))[:count]
    scorer = Scorer(windows[drawn], graph.metadata.scaling.std, schema.target_channels, ["mae"])
    donors = windows[np.roll(drawn, 1)]

    with open_model(graph) as model:
        mae = scorer.errors(TensorPredictor(windows.lookback, model.run)).loss("mae")
        increases = {}
        for position, feature in enumerate(schema.known):
            swapped_mae = scorer.errors(_swapping(model, position, donors)).loss("mae")
            increases[feature.name] = float(100 * (swapped_mae - mae) / max(mae, _LEAST_MAE))
    ranked = sorted(increases.items(), key=lambda pair: pair[1], reverse=True)
    return Importance(windows=len(drawn), mae=mae, mae_increase=dict(ranked), learned=learned)


def _swapping(model: LoadedModel, position: int, donors: Windows) -> TensorPredictor:
    """Return a predictor that takes the known value at `position` from the donors, in turn."""
    donor_batches = donors.batches()

    def run(inputs: Tensors) -> Forecast:
        donated = next(donor_batches).inputs()[KNOWN][..., position]
        known = inputs[KNOWN].copy()
        # Where a donor's history had not begun, it has no value to give.
        known[..., position] = np.where(np.isnan(donated), known[..., position], donated)
        return model.run({**inputs, KNOWN: known})

    return TensorPredictor(donors.lookback, run)

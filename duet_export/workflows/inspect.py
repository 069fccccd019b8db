"""What a model file holds, and what the model decides on real windows."""

from typing import Any, TypedDict

import msgspec
import numpy as np

from duet_core.config import as_settings
from duet_core.data.arrays import KNOWN, Forecast, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Scorer
from duet_core.table_options import TableOptions
from duet_export.backends.registry import checked_metadata, open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.runtime.explain import decisions

_MAX_CELLS = 2**26  # of masks, over all the windows looked at
_MAX_SHUFFLED = 4096  # windows times channels
_OF_GRAPHS_ALONE = {"target", "distances", "split_distances", "self_test", "written_by", "levels"}
_BULKY = {"intervals": "quantiles", "calibration": "factors", "holidays": "dates"}


class Decisions(TypedDict):
    """How often each expert was chosen, and each channel attended to each other one."""

    windows: int
    expert_share: list[float]
    expert_weight: list[float]
    channels: list[str]
    attention: list[list[float]]


class Importance(TypedDict):
    """The scaled MAE, and by how many percent it rises when a known value is another window's."""

    windows: int
    mae: float
    mae_increase: dict[str, float]
    learned: bool | None  # whether the model was trained on these windows; None if that is unknown


def inspect(file: ModelFile, data: Any, options: TableOptions | None) -> dict[str, Any]:
    """Return a file's metadata and, with `data`, what the model decides on it."""
    report: dict[str, Any] = {"file": file.name, "kind": file.kind, "bytes": len(file.content)}
    if file.kind == "checkpoint":
        checkpoint = file.checkpoint()
        from duet_export.reference.oracle import describe

        metadata = describe(checkpoint)
        stored = msgspec.to_builtins(metadata).items()
        report |= {key: one for key, one in stored if key not in {*_OF_GRAPHS_ALONE, "checksum"}}
        report["training"] = as_settings(checkpoint.training) | {
            "epochs_run": len(checkpoint.epochs),
            "kept_epoch": checkpoint.kept_epoch,
            "validation_loss": checkpoint.validation_loss,
            "resumable": checkpoint.resume is not None,
            "parity_windows": len(checkpoint.validation or ()),
        }
    else:
        metadata = checked_metadata(file)
        report |= msgspec.to_builtins(metadata)
        report["self_test"] = {"windows": len(metadata.self_test.windows)}
    for key, array in _BULKY.items():
        (report.get(key) or report["table"].get(key) or {}).pop(array, None)
    if data is None:
        return report
    with require_extras():
        from duet_core.scoring.backtest import unlearned
        from duet_core.tables import read_table
        from duet_export.workflows.pipeline import all_windows
    graph = _graph(file)
    table = read_table(data, options, metadata.table).for_lookback(metadata.model.lookback)
    windows = all_windows(table, metadata)
    report["decisions"] = _decisions(graph, windows)
    if metadata.table.known and len(windows) < windows.horizon + 8:
        export_log.warning(
            "%d windows are too few and too alike to show what known values add", len(windows)
        )
    elif metadata.table.known:
        report["importance"] = _importance(graph, *unlearned(table, windows, metadata.table))
    return report


def _graph(file: ModelFile) -> ModelFile:
    if file.kind in ("engine", "library"):
        what = "an engine" if file.kind == "engine" else "a library"
        raise ConfigError(f"{what} hides its decisions; inspect its checkpoint or ONNX file")
    if file.kind == "onnx":
        return file
    from duet_export.workflows.onnx_file import ungated_onnx

    return ModelFile("onnx", ungated_onnx(file.checkpoint()), file.path)


def _decisions(graph: ModelFile, windows: Windows) -> Decisions:
    """The share of rows that each expert takes, and of windows in which i attends to j."""
    config = graph.metadata.model
    windows = windows.drawn(int(np.clip(_MAX_CELLS // config.channels**2, 16, 4096)))
    gates, mask = decisions(graph, (batch.inputs() for batch in windows.batches()))
    return Decisions(
        windows=len(windows),
        expert_share=(gates > 0).mean((0, 1)).tolist(),
        expert_weight=gates.mean((0, 1)).tolist(),
        channels=list(graph.metadata.table.channels),
        attention=mask.mean(0).tolist(),
    )


def _importance(graph: ModelFile, windows: Windows, learned: bool | None) -> Importance:
    schema, std = graph.metadata.table, graph.metadata.scaling.std
    generator = np.random.default_rng(0)  # even spacing could lock on to one hour of the day
    order = generator.permutation(len(windows))[: max(_MAX_SHUFFLED // len(std), 64)]
    scorer = Scorer(windows[order], std, schema.target_channels, ["mae"])
    others = windows[np.roll(order, 1)]

    def mae_with_swapped(model: LoadedModel, feature: int | None) -> float:
        batches, is_swapped = others.batches(), np.arange(len(schema.known)) == feature

        def run(inputs: Tensors) -> Forecast:
            known = np.where(is_swapped, next(batches).inputs()[KNOWN], inputs[KNOWN])
            return model.run({**inputs, KNOWN: known})

        return scorer.errors(TensorPredictor(windows.lookback, run)).loss("mae")

    with open_model(graph) as model:
        mae, *swapped = (mae_with_swapped(model, at) for at in (None, *range(len(schema.known))))
    increases = 100 * (np.array(swapped) - mae) / max(mae, 1e-30)
    ranked = np.argsort(-increases, kind="stable")
    by_name = {schema.known[at].name: float(increases[at]) for at in ranked}
    return Importance(windows=len(order), mae=mae, mae_increase=by_name, learned=learned)

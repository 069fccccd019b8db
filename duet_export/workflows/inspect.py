"""What a model file holds, and what the model decides on real windows."""

from typing import Any

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from duet_core.config import as_settings
from duet_core.data.forecast import Forecast
from duet_core.data.tensors import KNOWN, Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.imports import require_extras
from duet_core.reports import Report
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Scorer
from duet_core.table_options import TableOptions
from duet_export.backends.registry import checked_metadata, open_model
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import Kind, ModelFile
from duet_export.formats.metadata import Metadata

_MAX_CELLS = 2**26  # of masks, over all the windows looked at
_MAX_SHUFFLED = 4096  # windows times channels
_OF_GRAPHS_ALONE = (
    "target",
    "distances",
    "split_distances",
    "self_test",
    "written_by",
    "checksum",
    "levels",
)


class Run(Report, frozen=True):
    """How a checkpoint's training went."""

    epochs_run: int
    kept_epoch: int
    validation_loss: float | None
    resumable: bool
    parity_windows: int


class Decisions(Report, frozen=True):
    """How often each expert was chosen, and each channel attended to each other one."""

    windows: int
    expert_share: list[float]
    expert_weight: list[float]
    channels: list[str]
    attention: list[list[float]]


class Importance(Report, frozen=True):
    """The scaled MAE, and by how many percent it rises when a known value is another window's."""

    windows: int
    mae: float
    mae_increase: dict[str, float]
    learned: bool | None  # whether the model was trained on these windows; None if that is unknown


class Inspection(Report, frozen=True):
    """The report of `inspect`."""

    file: str
    kind: Kind
    bytes: int
    metadata: Metadata
    training: dict[str, Any] | UnsetType = UNSET  # a checkpoint's settings, and its Run
    decisions: Decisions | UnsetType = UNSET
    importance: Importance | UnsetType = UNSET

    def as_dict(self) -> dict[str, Any]:
        """With the metadata's keys at the top, less its bulky arrays."""
        own = super().as_dict()
        metadata: dict[str, Any] = own.pop("metadata")
        metadata["self_test"] = {"windows": len(self.metadata.self_test.windows)}
        if self.metadata.intervals:
            del metadata["intervals"]["quantiles"]
        if self.metadata.table.holidays:
            del metadata["table"]["holidays"]["dates"]
        if self.metadata.calibration:
            del metadata["calibration"]["factors"]
        if self.kind == "checkpoint":
            metadata = {key: one for key, one in metadata.items() if key not in _OF_GRAPHS_ALONE}
        return {key: own.pop(key) for key in ("file", "kind", "bytes")} | metadata | own


def inspect(file: ModelFile, data: Any, options: TableOptions | None) -> Inspection:
    """Describe a model file and, with `data`, what the model decides on it."""
    if file.kind == "checkpoint":
        found = _inspect_checkpoint(file)
    else:
        found = Inspection(file.name, file.kind, len(file.content), checked_metadata(file))
    if data is None:
        return found
    with require_extras():
        from duet_core.scoring.leakage import unlearned
        from duet_core.tables import read_table
        from duet_export.workflows.real_windows import all_windows
    metadata = found.metadata
    graph = _graph(file)
    table = read_table(data, options, metadata.table).for_lookback(metadata.model.lookback)
    windows = all_windows(table, metadata)
    found = replace(found, decisions=_decisions(graph, windows))
    if not metadata.table.known:
        return found
    return replace(found, importance=_importance(graph, *unlearned(table, windows, metadata.table)))


def _inspect_checkpoint(file: ModelFile) -> Inspection:
    with require_extras():
        from duet_export.formats.checkpoints import as_checkpoint
        from duet_export.reference.describe import describe
    checkpoint = as_checkpoint(file)
    run = Run(
        epochs_run=len(checkpoint.epochs),
        kept_epoch=checkpoint.kept_epoch,
        validation_loss=checkpoint.validation_loss,
        resumable=checkpoint.resume is not None,
        parity_windows=len(checkpoint.validation or ()),
    )
    training = as_settings(checkpoint.training) | run.as_dict()
    return Inspection(file.name, file.kind, len(file.content), describe(checkpoint), training)


def _graph(file: ModelFile) -> ModelFile:
    if file.kind in ("engine", "library"):
        what = "an engine" if file.kind == "engine" else "a library"
        raise ConfigError(f"{what} hides its decisions; inspect its checkpoint or ONNX file")
    if file.kind == "onnx":
        return file
    from duet_export.formats.checkpoints import as_checkpoint
    from duet_export.workflows.export.onnx_file import ungated_onnx

    return ModelFile("onnx", ungated_onnx(as_checkpoint(file)), file.path)


def _decisions(graph: ModelFile, windows: Windows) -> Decisions:
    """The share of rows that each expert takes, and of windows in which i attends to j."""
    with require_extras():
        from duet_export.backends.sessions import cpu_session
        from duet_export.graph.mask import MASK
        from duet_export.graph.router import GATES
        from duet_export.graph.writer import with_outputs

    config = graph.metadata.model
    windows = windows.spread_out(int(np.clip(_MAX_CELLS // config.channels**2, 16, 4096)))
    tensors = [GATES, MASK] if config.channels > 1 else [GATES]
    session = cpu_session(with_outputs(graph.content, tensors))
    routed, weight = np.zeros((2, config.experts))
    attended = np.zeros((config.channels, config.channels))
    for batch in windows.batches():
        gates, *mask = session.run(tensors, batch.inputs())
        routed += (gates > 0).mean(0) * len(batch)
        weight += gates.mean(0) * len(batch)
        attended += mask[0].sum(0) if mask else len(batch)
    return Decisions(
        windows=len(windows),
        expert_share=(routed / len(windows)).tolist(),
        expert_weight=(weight / len(windows)).tolist(),
        channels=list(graph.metadata.table.channels),
        attention=(attended / len(windows)).tolist(),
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
    return Importance(
        len(order), mae, {schema.known[at].name: float(increases[at]) for at in ranked}, learned
    )

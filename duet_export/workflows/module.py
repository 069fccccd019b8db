"""`export_module`: from any PyTorch forecaster to a verified ONNX file."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, Unpack

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from duet_core.config import MAX_PARAMETERS, ModelConfig, checked_settings
from duet_core.data.arrays import HISTORY, Floats, Forecast, Tensors
from duet_core.data.bands import Intervals
from duet_core.data.schema import Scaler, Shares, Split
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError
from duet_core.files import PathLike, claiming, write_model
from duet_core.keywords import public
from duet_core.logs import export_log, showing_warnings
from duet_core.messages import option
from duet_core.preparation.dataset import fit_scaler
from duet_core.preparation.schemas import schema_of
from duet_core.scoring.calibration import calibrate, note_uncalibrated
from duet_core.scoring.predictor import TensorPredictor
from duet_core.table_options import TableKeywords, TableOptions, merge_options
from duet_core.tables import Source, Table, read_table, windows_in
from duet_core.training.authors import ScalerSource, read_scaler
from duet_core.version import __version__
from duet_export.backends.registry import open_model
from duet_export.formats.metadata import Metadata, ModuleInfo, ScalerValues
from duet_export.parity.gate import GateReport, pass_gate
from duet_export.reference import probes
from duet_export.tracing.eager import Call, EagerModule, keeping_random_state
from duet_export.tracing.envelope import write_traced
from duet_export.tracing.gate import ModuleGate
from duet_export.tracing.self_test import self_test_of
from duet_export.tracing.survey import surveyed
from duet_export.tracing.trace import traced_graph
from duet_export.workflows.pipeline import GraphOptions, all_windows

# The module first runs on this many real windows, and on as many synthetic ones, which are unlike
# each other even where the table is short.
_WINDOWS_SURVEYED = 4
_SURVEY_SEED = 5


class ModuleReport(GateReport):
    """The report of `export_module`."""

    output: str
    bytes: int
    module: str
    rewrites: list[str]
    interval_levels: list[float]  # The validation part was long enough for these, in percent.


@public
@showing_warnings()
def export_module(
    module: nn.Module,
    output: PathLike,
    *,
    data: Source,
    lookback: int,
    horizon: int,
    call: Call | None = None,
    scaler: ScalerSource | Literal[False] | None = None,
    split: Shares | None = None,
    rows: int | None = None,
    level: float | Sequence[float] | None = None,
    force: bool = False,
    table: TableOptions | None = None,
    **table_keywords: Unpack[TableKeywords],
) -> ModuleReport:
    """Trace any PyTorch forecaster into one self-contained ONNX file, if that passes its gate.

    The file takes `history`, `[batch, lookback, channels]`, and gives `forecast`,
    `[batch, horizon, channels]`. Both are float32 in raw units, and the batch may have any size.
    A copy of the module is run, on the CPU and after `eval()`, so the module stays as it is.

    Args:
        module: It takes a standardised `[batch, lookback, channels]`, and gives a standardised
            `[batch, horizon, channels]`, alone or beside tensors of other shapes.
        output: The file to write. An earlier model of other channels is kept as `NAME.previous`.
        data: The table that the module was trained on, with its channels in the module's order.
            It gives their names, the scaler, the intervals and the gate's real windows.
        lookback: The rows of history that the module reads.
        horizon: The steps that it forecasts.
        call: How to run it, if not as `module(history)`. An example is
            `lambda module, history: module(history, None, None, None)`.
        scaler: `mean` and `std`, each `[channels]`, as a mapping or a JSON file. False means that
            the module reads and writes raw values. By default it is fitted to the training part.
        split: The shares of training, validation and test. The default is 0.7, 0.1 and 0.2.
        rows: How many time steps from the start are split so. The default is all of them.
        level: One or more levels in percent, such as 80, whose bounds the file should also give.
        force: Whether to replace a file that is no ONNX file of duet-export's.
        table: How to read `data`. Each of its options is a keyword too.

    Returns:
        The file's size, the rewrites that were made, and the gate's figures, which list each
        window that it excused.

    Raises:
        ConfigError: A keyword is invalid. Or the module fails, cannot be traced, is random in
            another way than by `gumbel_softmax`, or mixes the windows of a batch.
        ParityError: The file fails its gate. Whatever was at `output` is then untouched.
        DataError: `data` cannot be read, or is too short for a window.
        OutputError: `output` cannot be written, or is a file of another kind.
    """
    _check_module(module, call)
    _check_kind_of_scaler(scaler)
    table_options = merge_options(table, table_keywords)
    sizes = checked_settings({"lookback": lookback, "horizon": horizon})
    parts = Split().changed(split, rows)
    with claiming(output, data, scaler, kind="ONNX file", force=force), keeping_random_state():
        loaded = read_table(data, table_options)
        loaded.check_rows(rows)
        config = ModelConfig(
            lookback=sizes["lookback"],
            horizon=sizes["horizon"],
            channels=len(loaded.channels),
            body=False,
            traced=True,
        )
        metadata = _described(module, config, loaded, parts, scaler)
        eager = EagerModule(module, call, config, None if scaler is False else metadata.scaling)
        loaded = loaded.for_lookback(config.lookback)
        real = all_windows(loaded, metadata)

        examples = _examples(real, metadata)
        rewrites = surveyed(eager, examples, metadata.scaling)
        validation = windows_in(loaded, config.lookback, config.horizon, parts, "validation")
        assert metadata.module is not None
        metadata = replace(
            metadata,
            module=replace(metadata.module, rewrites=tuple(rewrites.described())),
            intervals=_intervals(eager, validation, metadata),
            self_test=self_test_of(eager, metadata.scaling),
        )
        note_uncalibrated(metadata.bands, None)
        metadata = GraphOptions("onnxruntime", level=level).with_levels(metadata)

        content = write_traced(traced_graph(eager, rewrites, examples), metadata)
        with open_model(content) as model:
            figures = pass_gate(model, ModuleGate(eager, real))
        write_model(output, content)

    if scaler is None and split is None:
        export_log.warning(
            "the scaler was fitted to the first %s of the table. If the module was trained with "
            "another, give %s or %s",
            f"{parts.shares[0]:.0%}",
            option("split"),
            option("scaler"),
        )
    return ModuleReport(
        output=str(output),
        bytes=len(content),
        module=eager.name,
        rewrites=rewrites.described(),
        interval_levels=list(metadata.intervals.levels) if metadata.intervals else [],
        **figures,
    )


def _check_module(module: object, call: object) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"export_module takes a torch.nn.Module, got {type(module).__name__}. Build the "
            "module and load its weights first. For a checkpoint of DUET, use export_onnx"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise ConfigError("a TorchScript module cannot be traced again; give its Python original")
    if call is not None and not callable(call):
        raise ConfigError(f"{option('call')} takes a function of the module and a history")
    if (count := _parameters(module)) > MAX_PARAMETERS:
        raise ConfigError(f"the module has {count:,} weights; the limit is {MAX_PARAMETERS:,}")


def _check_kind_of_scaler(scaler: object) -> None:
    if scaler is None or scaler is False or isinstance(scaler, Mapping | str | os.PathLike):
        return
    raise ConfigError(
        f"{option('scaler')} takes a mapping of mean and std, a JSON file of one, or False; got "
        f"{type(scaler).__name__}. For scikit-learn's, pass "
        '{"mean": scaler.mean_, "std": scaler.scale_}'
    )


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _described(
    module: nn.Module,
    config: ModelConfig,
    table: Table,
    split: Split,
    given_scaler: ScalerSource | Literal[False] | None,
) -> Metadata:
    """Return the metadata that follows from the arguments, before the module has run."""
    scaler: Scaler
    if given_scaler is None or given_scaler is False:
        # Even where the graph applies no scaler, errors and tolerances need its units.
        scaler = fit_scaler(table, split)
    else:
        scaler = read_scaler(given_scaler, config.channels)
    return Metadata(
        written_by=__version__,
        model=config,
        table=schema_of(table, split, None),
        scaler=ScalerValues(scaler.mean.tolist(), scaler.std.tolist()),
        self_test=None,
        module=ModuleInfo(
            name=type(module).__name__,
            parameters=_parameters(module),
            rewrites=(),
            scaled=given_scaler is not False,
            torch_version=str(torch.__version__),
        ),
    )


def _examples(real: Windows, metadata: Metadata) -> Floats:
    """Return a few raw histories, on which the module is surveyed and traced."""
    synthetic = probes.ordinary(metadata, _WINDOWS_SURVEYED, _SURVEY_SEED).inputs[HISTORY]
    return np.concatenate([real.drawn(_WINDOWS_SURVEYED).history(), synthetic])


def _intervals(module: EagerModule, validation: Windows, metadata: Metadata) -> Intervals | None:
    """Fit conformal intervals to the module's errors in the validation part."""
    if not len(validation):
        export_log.warning(
            "the file has no intervals, as the validation part holds no window. Give more rows, "
            "or a larger validation share in %s",
            option("split"),
        )
        return None

    def forecast(inputs: Tensors) -> Forecast:
        return Forecast(module.forecasts(inputs[HISTORY], torch.float32))

    predictor = TensorPredictor(metadata.model.lookback, forecast)
    intervals, _ = calibrate(predictor, validation, metadata.model, metadata.scaling)
    return intervals

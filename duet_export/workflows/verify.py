"""The `verify` command: checking a file that is already written."""

from typing import Any, Unpack

import duet_core
from duet_core.config import ModelConfig
from duet_core.errors import ConfigError, ParityError
from duet_core.extras import require_extras
from duet_core.keywords import public
from duet_core.messages import listing, option
from duet_core.table_options import TableKeywords, TableOptions
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, as_checkpoint
from duet_export.formats.metadata import Metadata, Precision
from duet_export.parity.gate import Gate, GateReport, pass_gate
from duet_export.workflows.gate_data import options_of_data


class VerifyReport(GateReport):
    """The report of `verify`."""

    model: str
    precision: Precision


@public
def verify(
    model: ModelSource,
    *,
    against: "ModelSource | None" = None,
    data: Any = None,
    table: TableOptions | None = None,
    device: str | None = None,
    trust: bool = False,
    **table_keywords: Unpack[TableKeywords],
) -> VerifyReport:
    """Run a model's self-test and, `against` its checkpoint, the whole gate of its export.

    The self-test alone needs no PyTorch and no data.

    Args:
        model: An ONNX file, an engine, a C library or a checkpoint, as a path or as bytes.
        against: The checkpoint that it was made from. A checkpoint is checked against itself.
        data: A table whose windows the gate uses, in place of those that the checkpoint keeps.
        table: How to read `data`. Each of its options is a keyword too.
        device: Where the model runs, such as "cpu" or "cuda:1". By default, where its kind does.
        trust: Whether to load a C library, which is code.

    Returns:
        The figures of each test that the model passed.

    Raises:
        ParityError: The model fails a test, or is not from that checkpoint.
        ModelFileError: A file is missing or damaged, or has lost its metadata.
        ConfigError: A keyword is unknown, or `data` is given without `against`.
        DataError: `data` cannot be read, or has too few windows.
        BackendError: The device, or a library that the model needs, is missing.
    """
    options = options_of_data(data, table, table_keywords)
    file = ModelFile.read(model, trust=trust)
    if against is None and file.kind == "checkpoint":
        against = model
    if against is None and data is not None:
        raise ConfigError(
            f"{option('data')} needs {option('against')}: forecasts of real rows are compared "
            "with it"
        )
    with open_model(file, device) as loaded:
        gate = None if against is None else _gate(loaded.metadata, against, data, options)
        figures = pass_gate(loaded, gate)
    return VerifyReport(model=file.name, precision=loaded.metadata.precision, **figures)


def _gate(metadata: Metadata, against: ModelSource, data: Any, table: TableOptions) -> Gate:
    """Return the gate that a file of this precision passed when it was exported."""
    if metadata.model.traced:
        raise ConfigError(
            "the model was traced from a PyTorch module, so it has no checkpoint. Leave out "
            f"{option('against')} to run its self-test; export_module runs the whole gate"
        )
    with require_extras():
        from duet_export.backends.pytorch import eager_model
        from duet_export.parity.exact import ExactGate
        from duet_export.parity.tolerance import ToleranceGate, split_for_calibration
        from duet_export.workflows.pipeline import read_windows

    # The threshold is a choice of the export, and may differ from the checkpoint's.
    checkpoint = as_checkpoint(against).at_threshold(metadata.model.threshold)
    _check_same_model(metadata, checkpoint)
    is_fp32 = metadata.precision == "fp32"
    real = checkpoint.validation
    if data is not None:
        real = read_windows(data, table, metadata, with_future=not is_fp32)
    if is_fp32:
        return ExactGate(checkpoint, real)
    _, scored = split_for_calibration(real, metadata)
    return ToleranceGate(eager_model(checkpoint), scored)


def _check_same_model(metadata: Metadata, checkpoint: "duet_core.Checkpoint") -> None:
    different = [
        setting
        for setting in ModelConfig.__struct_fields__
        if getattr(metadata.model, setting) != getattr(checkpoint.config, setting)
    ]
    if metadata.table.channels != checkpoint.schema.channels:
        different.append("channel names")
    if metadata.table.known != checkpoint.schema.known:
        different.append("known values")
    if different:
        raise ParityError(f"the model is not from this checkpoint: {listing(different)} differ")

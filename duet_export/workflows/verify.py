"""Checking a file that is already written."""

from typing import Any

from duet_core.config import as_settings
from duet_core.errors import ConfigError, ParityError
from duet_core.extras import require_extras
from duet_core.messages import listing
from duet_core.table_options import TableOptions
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, as_checkpoint
from duet_export.formats.metadata import Metadata, Precision
from duet_export.parity import gate as gates
from duet_export.parity.gate import Gate, GateReport, ToleranceGate


class VerifyReport(GateReport):
    """The report of `verify`."""

    model: str
    precision: Precision


def verify(
    model: ModelSource,
    *,
    against: "ModelSource | None" = None,
    data: Any = None,
    table: TableOptions | None = None,
    device: str | None = None,
    trust: bool = False,
) -> VerifyReport:
    """Run the model's self-test and, `against` its checkpoint, the whole export gate.

    Returns the figures of a pass, or raises ParityError.
    """
    file = ModelFile.read(model, trust=trust)
    if against is None and file.kind == "checkpoint":
        against = model
    if against is None and data is not None:
        raise ConfigError("--data needs --against: forecasts of real rows are compared with it")
    with open_model(file, device) as loaded:
        gate = None if against is None else _gate(loaded.metadata, against, data, table)
        figures = gates.pass_gate(loaded, gate)
    return VerifyReport(model=str(model), precision=loaded.metadata.precision, **figures)


def _gate(metadata: Metadata, against: ModelSource, data: Any, table: TableOptions | None) -> Gate:
    with require_extras():
        from duet_export.backends.pytorch import eager_model
        from duet_export.parity.exact import ExactGate
        from duet_export.workflows.pipeline import read_windows

    checkpoint = as_checkpoint(against).at_threshold(metadata.model.threshold)
    ours, theirs = as_settings(metadata.model), as_settings(checkpoint.config)
    different = [name for name in ours if ours[name] != theirs[name]]
    if metadata.table.channels != checkpoint.schema.channels:
        different.append("channel names")
    if metadata.table.known != checkpoint.schema.known:
        different.append("known values")
    if different:
        raise ParityError(f"the model is not from this checkpoint: {listing(different)} differ")
    exact = metadata.precision == "fp32"
    real = checkpoint.validation
    if data is not None:
        real = read_windows(data, table, metadata, with_future=not exact)
    if exact:
        return ExactGate(checkpoint, real)
    _, scored = gates.split_for_calibration(real, metadata)
    return ToleranceGate(eager_model(checkpoint), scored)

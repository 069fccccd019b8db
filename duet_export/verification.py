"""Checking a file that is already written."""

from typing import TYPE_CHECKING, Any

from duet_core.config import as_settings
from duet_core.data.options import TableOptions
from duet_core.errors import ConfigError, ParityError, listing
from duet_core.files import PathLike
from duet_core.imports import naming_extras
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.loading import ModelFile

if TYPE_CHECKING:
    from duet_core.checkpoint import Checkpoint


def verify(
    model: PathLike,
    *,
    against: "Checkpoint | PathLike | None" = None,
    data: Any = None,
    table: TableOptions | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Run the model's self-test and, `against` its checkpoint, the whole export gate.

    Returns the figures of a pass, or raises ParityError.
    """
    file = ModelFile.read(model)
    if against is None and file.kind == "checkpoint":
        against = model
    if against is None and data is not None:
        raise ConfigError("--data needs --against: forecasts of real rows are compared with it")
    with Forecaster(file, device, None) as forecaster:
        report = {"model": str(model), "precision": forecaster._metadata.precision}
        gate = {} if against is None else _gate(forecaster, against, data, table)
        return report | gate | {"self_test": forecaster.self_test()}


def _gate(
    forecaster: Forecaster, against: "Checkpoint | PathLike", data: Any, table: TableOptions | None
) -> dict[str, Any]:
    with naming_extras():
        from duet_export.checkpoints import as_checkpoint
        from duet_export.parity.exact import ExactGate
        from duet_export.parity.reduced import check_reduced, divide
        from duet_export.real_windows import read_windows
        from duet_export.torch_runners import EagerRunner

    metadata = forecaster._metadata
    checkpoint = as_checkpoint(against).at_threshold(metadata.model.threshold)
    ours, theirs = as_settings(metadata.model), as_settings(checkpoint.config)
    different = [name for name in ours if ours[name] != theirs[name]]
    different += ["channel names"] * (metadata.table.channels != checkpoint.schema.channels)
    if different:
        raise ParityError(f"the model is not from this checkpoint: {listing(different)} differ")
    real = checkpoint.validation if data is None else read_windows(data, table, metadata)
    if metadata.limits is None:
        return {"parity": ExactGate(checkpoint, real).check(forecaster._live())}
    _, scored = divide(real, metadata)
    return {
        "accuracy": check_reduced(forecaster._live(), EagerRunner(checkpoint), scored, metadata)
    }

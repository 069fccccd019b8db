"""The public `train`: a run with one candidate and no time limit."""

from typing import Unpack

from duet_core.files import PathLike
from duet_core.keywords import public
from duet_core.preparation.notes import note_idle_known
from duet_core.preparation.request import Request, TrainKeywords, parse_request
from duet_core.tables import Source, Table
from duet_core.training.checkpoint import Checkpoint
from duet_core.training.outputs import left_behind
from duet_core.training.refit import refit
from duet_core.training.run import Candidate, opened_run


@public
def train(
    data: Source,
    output: PathLike | None = None,
    *,
    horizon: int | None = None,
    resume: bool = False,
    force: bool = False,
    **keywords: Unpack[TrainKeywords],
) -> Checkpoint:
    """Train a model on a table, and return its best epoch.

    The model forecasts `[horizon, channels]` from `[lookback, channels]`. Each keyword is the flag
    of that name, such as `lookback=96`, `known=["price"]` or `fill=True`. A keyword wins over
    `config`, which wins over what the table suggests, and that over the `recipe`. The result's
    `reasons` say why each setting has its value.

    Args:
        data: A path, or a pandas or Polars frame.
        output: Where the best epoch so far is kept. Without it, no file is written.
        horizon: The steps to forecast. It may also come from `config`, `init` or a resumed run.
        resume: Continue the run that was stopped in `output`.
        force: Replace an `output` that is no checkpoint.

    Raises:
        ConfigError: A keyword is unknown or invalid, or would have no effect on this model.
        DataError: The table cannot be read as it is, or the loss is not finite.
        ModelFileError: `init`, or the run to resume, cannot be read.
        OutputError: `output` cannot be written, or another run is writing it.
        BackendError: The `device` is not there.
    """
    request = parse_request(horizon, keywords, resume=resume, force=force)
    return train_as_requested(data, output, request)


def train_as_requested(
    data: Source | Table, output: PathLike | None, request: Request
) -> Checkpoint:
    """Do what `train` does, for a call that has been parsed."""
    resumed = left_behind(output, as_candidate=False) if request.resume else None
    with opened_run(data, output, request, resumed) as run:
        run.train([Candidate("default")])
        chosen = run.write()
        refitted = refit(run, chosen) if request.refit else None
    model = refitted or chosen
    note_idle_known(model.config)
    return model

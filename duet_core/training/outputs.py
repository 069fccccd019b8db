"""The files of a run: claiming them, keeping what they replace, and finding one to resume."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from duet_core import files
from duet_core.errors import ConfigError, OutputError
from duet_core.files import PathLike, before_refit
from duet_core.messages import option
from duet_core.preparation.request import Request
from duet_core.training.checkpoint import Checkpoint


@contextmanager
def claimed_outputs(output: PathLike | None, request: Request, *inputs: object) -> Iterator[None]:
    """Refuse other runs with this output, and keep the files that it replaces until the end."""
    if output is None:
        yield
        return
    paths = [output, before_refit(output)] if request.refit else [output]
    with ExitStack() as stack:
        for path in paths:
            claim = files.claiming(path, *inputs, kind="checkpoint", force=request.force)
            stack.enter_context(claim)
            if not request.resume:
                stack.enter_context(files.keeping_previous(path))
        yield
    if not request.refit:
        _delete_stale_before_refit(output, inputs)


def _delete_stale_before_refit(output: PathLike, inputs: tuple[object, ...]) -> None:
    """Delete what an earlier run kept from before its refit, which would now pass for this run's.

    It stays if it is an input, or a model of other channels.
    """
    stale = before_refit(output)
    if not files.is_of_kind(stale, "checkpoint"):
        return
    if files.channels_of([stale.read_bytes()]) != files.channels_of([Path(output).read_bytes()]):
        return
    with suppress(OutputError):
        files.check_writable(stale, *inputs)
        stale.unlink()


def left_behind(output: PathLike | None, as_candidate: bool) -> Checkpoint:
    """Return the model that an earlier run left in the output, if that run can go on.

    A model that is wanted `as_candidate` must not have learned the validation rows, so the one
    from before its refit stands in for it.
    """
    if output is None or not Path(output).exists():
        raise ConfigError(
            f"{option('resume', True)} continues the output checkpoint, and {output} is absent"
        )
    model = Checkpoint.load(output)
    is_finished_refit = model.schema.refit and model.began_with is None
    if as_candidate and is_finished_refit and before_refit(output).exists():
        model = Checkpoint.load(before_refit(output))
    if model.began_with is None:
        state = "finished, refit and all" if model.schema.refit else "finished or imported"
        raise ConfigError(
            f"{output} is {state}, so there is nothing to resume. To train on from its weights, "
            f"use {option('init')} with another output"
        )
    return model

"""The one loader of checkpoints from the DUET authors' code, and the flags that it needs.

Such a file holds bare weights. The settings and the scaler have to come from flags. Every command
that takes a model gets those flags, and receives our checkpoint in place of the authors' file.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from duet_core.errors import ConfigError
from duet_core.files import CHECKPOINT_MARK, PYTORCH_MAGIC, check_writable
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.cli.parsing import split_names, table_options

if TYPE_CHECKING:
    from duet_export.formats.file import ModelFile

# A command's parameter of one of these names holds the path of a model, or several paths.
_MODEL_PARAMETERS = ("checkpoint", "model", "models", "old", "new", "against", "init")

# A command's parameter of one of these names holds the path of a file that it writes.
_OUTPUT_PARAMETERS = ("output", "plot", "explain", "forecasts", "timing_cache")


def options_for(command: click.Command) -> list[click.Option]:
    """Return the flags of an import that a command lacks. One that takes no model needs none.

    A flag that the command has already, such as `evaluate`'s `--split`, serves both purposes.
    """
    if not any(parameter.name in _MODEL_PARAMETERS for parameter in command.params):
        return []
    options = [
        click.Option(["--config"], metavar="FILE", help="The settings of its run, as JSON."),
        click.Option(["--split"], metavar="A,B,C", help="Its run's split, to refit the scaler."),
        click.Option(["--rows"], type=int, help="The time steps that its run used."),
        click.Option(
            ["--data", "training_data"],
            metavar="TABLE",
            help="The table that it was trained on.  [default: DATA]",
        ),
        click.Option(["--scaler"], metavar="FILE", help='Or its scaler: JSON of "mean" and "std".'),
        click.Option(
            ["--channels"],
            multiple=True,
            metavar="A,B",
            callback=split_names,
            help="The channels' names, in the model's order.",
        ),
        click.Option(["--save-checkpoint"], metavar="PATH", help="Also keep it as one of ours."),
    ]
    present = {flag for parameter in command.params for flag in parameter.opts}
    return [added for added in options if added.opts[0] not in present]


@contextmanager
def authors_files_imported(context: click.Context, options: list[click.Option]) -> Iterator[None]:
    """Replace each of the authors' files among a command's arguments with our checkpoint of it.

    `options` are those of `options_for`. The command itself never receives them.
    """
    arguments = dict(context.params)
    for added in options:
        del context.params[str(added.name)]
    paths = [path for name in _MODEL_PARAMETERS for path in _as_tuple(arguments.get(name))]
    foreign_paths = [path for path in dict.fromkeys(paths) if _is_from_other_code(path)]
    if not foreign_paths:
        _refuse_unused(options, arguments, paths)
        yield
        return

    _check_outputs(arguments, paths, len(foreign_paths))
    imported = {path: _imported(path, arguments) for path in foreign_paths}
    for name in _MODEL_PARAMETERS:
        given = arguments.get(name)
        if isinstance(given, tuple):
            context.params[name] = tuple(imported.get(path, path) for path in given)
        elif given in imported:
            # Training lies below this package, so it knows a Checkpoint but no ModelFile.
            file = imported[given]
            context.params[name] = file.checkpoint() if name == "init" else file
    yield
    if arguments["save_checkpoint"]:
        (file,) = imported.values()
        file.checkpoint().save(arguments["save_checkpoint"])


def _as_tuple(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else given or ()


def _is_from_other_code(path: str) -> bool:
    """Tell whether `path` is a PyTorch file that duet-export did not write."""
    if not Path(path).is_file():
        return False
    try:
        with Path(path).open("rb") as file:
            start = file.read(max(map(len, PYTORCH_MAGIC)))
            is_pytorch = start.startswith(PYTORCH_MAGIC)
            return is_pytorch and CHECKPOINT_MARK not in file.read()
    except OSError:  # The command reads it next, and reports the reason.
        return False


def _refuse_unused(
    options: list[click.Option], arguments: dict[str, Any], paths: list[str]
) -> None:
    """Refuse flags of an import where there is nothing to import, since they would be ignored."""
    unused = [added.opts[0] for added in options if arguments[str(added.name)] is not None]
    if not unused:
        return
    for path in paths:
        if not Path(path).exists():
            raise ConfigError(f"cannot read {path}: No such file or directory")
    reason = f"{paths[0]} records its own settings" if paths else "no checkpoint is imported"
    raise ConfigError(f"{reason}, so drop {', '.join(unused)}")


def _check_outputs(arguments: dict[str, Any], paths: list[str], imports: int) -> None:
    """Fail now if an output would replace a file that the import reads."""
    files_read = [arguments.get(name) for name in ("config", "scaler", "data", "training_data")]
    outputs = [arguments.get(name) for name in _OUTPUT_PARAMETERS]
    for output in outputs:
        if output and output != "-":
            check_writable(output, *paths, *files_read)
    if saved := arguments["save_checkpoint"]:
        if imports > 1:
            raise ConfigError(f"--save-checkpoint keeps one model, and {imports} are imported")
        others = [*paths, *files_read, *outputs]
        check_writable(saved, *others, kind="checkpoint", force=bool(arguments.get("force")))


def _training_table(arguments: dict[str, Any]) -> str | None:
    """Return the table that the authors' run was trained on, if the arguments name one."""
    if "training_data" not in arguments:  # The command has a --data flag of its own.
        return arguments.get("data")
    if arguments["training_data"] is None and arguments["split"] is not None:
        # A split describes the training table, so here that can only be the command's DATA.
        return arguments.get("data")
    return arguments.get("training_data")


def _imported(path: str, arguments: dict[str, Any]) -> "ModelFile":
    from duet_core.training.authors import import_checkpoint
    from duet_export.formats.file import ModelFile

    data = _training_table(arguments)
    if data == "-":
        raise ConfigError("an import reads its table twice, so give it a path, not stdin")
    # Each of these keywords is also the name of its flag.
    keywords = {name: arguments[name] for name in ("config", "scaler", "channels", "split", "rows")}
    keywords["data"] = data
    checkpoint = import_checkpoint(path, table=table_options(arguments), **keywords)
    if checkpoint.training.scale and arguments["scaler"] is None:
        export_log.info("took %s as the table that %s was trained on, for its scaler", data, path)
    content = checkpoint.to_bytes()
    return ModelFile("checkpoint", content, path, import_flags=_words(keywords), loaded=checkpoint)


def _words(keywords: dict[str, Any]) -> tuple[str, ...]:
    """Spell the flags of an import, for a report that prints a command to run."""
    words: list[str] = []
    for name, value in keywords.items():
        if value is not None:
            words += shlex.split(option(name, value))
    return tuple(words)

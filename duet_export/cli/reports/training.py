"""The reports of train, tune and compress."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from duet_export.cli.reports.layout import Fields, in_words, megabytes, pick, table

if TYPE_CHECKING:
    from duet_core.tuning.run import Tuning
    from duet_export.workflows.compress import Compression


def training_lines(report: Fields) -> Iterator[str]:
    """Spell the report of `train`."""
    if report["kept_epoch"]:
        kept = f"epoch {report['kept_epoch']} of {report['epochs']}"
    else:
        kept = "the pretrained head"
    if report["validation_loss"]:
        kept += f", validation loss {report['validation_loss']:.4f}"
    yield f"wrote {report['output']}: {kept}"


def tuning_lines(report: "Tuning") -> Iterator[str]:
    """Spell the report of `tune`."""
    errors = ["mse", "mae"]
    if report["model"]["pinball"]:
        errors.append("pinball")
    contenders = [*report["candidates"], *report["baselines"]]
    if report["held_out"]:
        contenders.append(report["held_out"] | {"name": "the result, on the test part"})
    yield f"on {report['validation_windows']:,} validation windows, in scaled units:"
    yield table(
        [
            {"": in_words(contender["name"])} | pick(contender, *errors, "epochs", "seconds")
            for contender in contenders
        ]
    )
    if teacher := report["teacher"]:
        yield from _teacher_lines(teacher, errors)
    minutes = report["seconds"] / 60
    yield f"\nwrote {report['output']} in {minutes:.1f} minutes: {report['model']['name']}"
    if scored_model := report["before_refit"]:
        yield f"It was then refitted on all rows. The scores are those of {scored_model}"


def _teacher_lines(teacher: Fields, errors: list[str]) -> Iterator[str]:
    yield (
        f"\n{teacher['name']} forecast {teacher['labelled_windows']:,} training windows, and "
        f"validation gave it {teacher['weight']:.0%} of the result. On "
        f"{teacher['validation_windows']:,} validation windows:"
    )
    columns = [*errors, "lookback", "latency_ms"]
    yield table([{"": model["name"]} | pick(model, *columns) for model in teacher["models"]])


def compression_lines(report: "Compression") -> Iterator[str]:
    """Spell the report of `compress`."""
    rows = [_compression_row("teacher", model) for model in report["teachers"]]
    rows += [_compression_row("student", model) for model in report["tried"]]
    yield f"on {report['windows']:,} validation windows, in scaled units:"
    yield table(rows, name_columns=2)
    yield ""
    for speed in report["speed"]:
        yield (
            f"batch {speed['batch']}: {speed['ms']:.3g} ms once exported, "
            f"{speed['over_eager']:.1f} times as fast as the reference eager teacher and "
            f"{speed['over_exported']:.1f} times its ONNX file"
        )
    yield (
        f"wrote {report['output']}: {report['student']['name']}; as ONNX, "
        f"{megabytes(report['bytes'])} for the teacher's {megabytes(report['teacher_bytes'])}"
    )


def _compression_row(role: str, model: Fields) -> Fields:
    return {
        "": role,
        "model": model["name"],
        "mse": model["mse"],
        "% over the best teacher": model["mse_increase"],
        "weights": model["parameters"],
    }

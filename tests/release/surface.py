"""Everything that a user's program can depend on, as a set of lines. Uses public names alone."""

import inspect
import json
from pathlib import Path

import click
import onnx
import pandas as pd
import torch
from click.testing import CliRunner

import duet_core
import duet_export
from duet_export.cli import command

PUBLIC_CHECKPOINT = ("load", "save")


def keys(prefix, value):
    """The path to every key in nested dicts and lists."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{prefix}.{key}"
            yield from keys(f"{prefix}.{key}", inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from keys(f"{prefix}[]", inner)


def parameters(name, function):
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        default = "" if one.default is one.empty else f"={one.default!r}"
        if one.kind is one.VAR_KEYWORD:
            yield f"python {name}(**)"
            continue
        yield f"python {name}({one.name}{default})"
        if one.kind is one.POSITIONAL_OR_KEYWORD:
            yield f"python {name}({one.name} at {position})"


def python_names():
    for package in (duet_core, duet_export):
        for short in package.__all__:
            name, thing = f"{package.__name__}.{short}", getattr(package, short)
            yield f"python {name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield from (f"python {name} is {base.__name__}" for base in thing.__mro__[1:])
            elif inspect.isfunction(thing) or thing is duet_core.TableOptions:
                yield from parameters(name, thing)
    members = [(duet_core.Checkpoint, member) for member in PUBLIC_CHECKPOINT]
    members += [(duet_export.Forecaster, m) for m in dir(duet_export.Forecaster) if m[0] != "_"]
    for owner, member in members:
        name = f"{owner.__name__}.{member}"
        yield f"python {name}"
        if callable(getattr(owner, member)):
            yield from parameters(name, getattr(owner, member))


def flags():
    for name, one in command.commands.items():
        for position, parameter in enumerate(one.params):
            if isinstance(parameter, click.Argument):
                yield f"flag {name} argument {position}"
                continue
            for spelling in parameter.opts:
                line = f"flag {name} {spelling}"
                yield f"{line} {'switches' if parameter.is_flag else 'takes a value'}"
                yield from [f"{line} repeats"] * parameter.multiple
                yield from (f"{line} {c}" for c in getattr(parameter.type, "choices", ()))


def printed(*arguments):
    result = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def onnx_file(precision, path):
    model = onnx.load(path)
    entries = {entry.key: entry.value for entry in model.metadata_props}
    yield from keys(f"metadata {precision}", json.loads(entries["duet_export"]))
    for side, tensors in (("input", model.graph.input), ("output", model.graph.output)):
        for tensor in tensors:
            kind = tensor.type.tensor_type
            shape = [size.dim_param or size.dim_value for size in kind.shape.dim]
            yield f"tensor {precision} {side} {tensor.name} type {kind.elem_type} {shape}"
        yield f"tensor {precision} {side}s: {len(tensors)}"


def reports(frame, folder):
    """`frame` is hourly, with channels a, b and c and at least 1,000 rows."""
    csv, panel, pt = folder / "t.csv", folder / "panel.csv", folder / "m.pt"
    frame.to_csv(csv, index=False)
    pd.concat([frame.assign(id="x"), frame.assign(id="y")]).to_csv(panel, index=False)
    sizes = ("--lookback", 24, "--horizon", 6, "--epochs", 2, "--split", "0.5,0.35,0.15")
    yield from keys("json train", printed("train", csv, *sizes, "-o", pt))
    stored = torch.load(pt, weights_only=True)
    yield from (f"checkpoint {key}" for key in stored)
    yield from keys("checkpoint header", json.loads(stored["header"]))
    yield from keys("json inspect checkpoint", printed("inspect", pt))
    yield from keys("json verify checkpoint", printed("verify", pt))

    for precision in ("int8", "fp16", "fp32"):
        path = folder / f"{precision}.onnx"
        found = {
            "json onnx": printed("onnx", pt, "-o", path, "--precision", precision),
            "json verify": printed("verify", path, "--against", pt),
            "json inspect": printed("inspect", path, "--data", csv),
            "dict export_onnx": duet_export.export_onnx(pt, path, precision=precision),
            "dict verify": duet_export.verify(path, against=pt),
        }
        for name, report in found.items():
            yield from keys(f"{name} {precision}", report)
        yield from onnx_file(precision, path)

    forecaster, by_id = duet_export.Forecaster.load(path), duet_core.TableOptions(id_column="id")
    found = {
        "json evaluate": printed("evaluate", path, panel, "--id-column", "id"),
        "json bench": printed("bench", pt, path, "--seconds", 0, "--batch", 1, "--device", "cpu"),
        "json triton": printed("triton", path, "-o", folder / "models"),
        "dict evaluate": duet_export.evaluate(forecaster, panel, table=by_id),
        "dict triton": duet_export.write_triton_repository(path, folder / "models"),
        "dict self_test": forecaster.self_test(),
    }
    found["json bench"]["machine"]["versions"] = {}  # these depend on what is installed
    failing = ("--seconds", 0, "--device", "cpu", "--device", "cuda:99")
    found["json bench unavailable"] = printed("bench", path, *failing)["unavailable"]
    for name, report in found.items():
        yield from keys(name, report)
    yield f"columns {list(forecaster.predict_df(panel, id_column='id', level=[80, 95]))}"


def cycle_reports(frame, folder):
    """Of a model with known values. `frame` is as for `reports`."""
    csv, pt, path = folder / "t.csv", folder / "m.pt", folder / "m.onnx"
    pd.concat([frame.assign(id="x"), frame.assign(id="y")]).to_csv(csv, index=False)
    given = ("--id-column", "id", "--known", "c", "--calendar", "--horizon", 6, "--epochs", 1)
    found = {"tune": printed("tune", csv, *given, "--lookback", 24, "--minutes", 0.3, "-o", pt)}
    small = ("-o", folder / "small.pt", "--max-mse-increase", 1e4)
    found["compress"] = printed("compress", pt, "--data", csv, *small)
    found["onnx"] = printed("onnx", folder / "small.pt", "-o", path, "--level", 80)
    found["compare"] = printed("compare", pt, path, csv)
    found["inspect"] = printed("inspect", path, "--data", csv)
    for name, report in found.items():
        yield from keys(f"cycle json {name}", report)
    yield from (f"cycle {line}" for line in onnx_file("fp32", path))
    yield from (f"cycle checkpoint {key}" for key in torch.load(pt, weights_only=True))
    duet_export.evaluate(path, csv, level=[80], forecasts=folder / "scored.csv")
    yield f"cycle columns {list(pd.read_csv(folder / 'scored.csv', nrows=0))}"


def planning_reports(frame, folder):
    """Of a model with quantiles and holidays. `frame` is as for `reports`."""
    csv, pt, path = folder / "t.csv", folder / "m.pt", folder / "m.onnx"
    frame.to_csv(csv, index=False)
    given = ("--quantiles", "0.1,0.9", "--sums", "--holidays", "US", "--horizon", 6, "--epochs", 1)
    printed("train", csv, *given, "--lookback", 24, "-o", pt)
    found = {"onnx": printed("onnx", pt, "-o", path, "--level", 80)}
    found["native"] = printed("native", pt, "-o", folder / "m.so")
    found["calibrate"] = printed("calibrate", path, csv, "-o", folder / "new.onnx")
    found["evaluate"] = printed("evaluate", path, csv, "--by", "month")
    found["compare"] = printed("compare", path, folder / "m.so", csv, "--metric", "pinball")
    for name, report in found.items():
        yield from keys(f"planning json {name}", report)
    yield from (f"planning {line}" for line in onnx_file("fp32", path))
    yield f"planning columns {list(duet_export.Forecaster.load(path).predict_df(csv))}"
    for line in (folder / "m.h").read_text().splitlines():
        if line.startswith(("int duet_", "const char *duet_", "size_t duet_")):
            yield f"planning header {line}"
        elif line.startswith("#define DUET_"):
            yield f"planning header {line.split()[1]}"


def engine_reports(checkpoint, folder):
    """Needs a TensorRT builder."""
    engine, path = folder / "m.engine", folder / "m.onnx"
    duet_export.export_onnx(checkpoint, path)
    yield from keys("engine json checkpoint", printed("tensorrt", checkpoint, "-o", engine))
    yield from keys("engine dict onnx", duet_export.build_engine(path, engine))
    yield from keys(
        "engine dict fp16", duet_export.build_engine(checkpoint, engine, precision="fp16")
    )
    yield from keys("engine metadata", json.loads(Path(f"{engine}.json").read_text()))
    yield from keys("engine inspect", printed("inspect", engine))

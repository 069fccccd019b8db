import ctypes
import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from msgspec.structs import replace as replace_fields

from duet_core import train
from duet_core.data.known import Feature
from duet_export import (
    ConfigError,
    DataError,
    Forecaster,
    ModelFileError,
    OutputError,
    ParityError,
    build_library,
    export_onnx,
)
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import framed, split_library, suffix_for
from duet_export.native import compiler
from duet_export.native.blocks import mask
from duet_export.native.compiler import compile_library, find_compiler
from duet_export.native.source import CSource
from duet_export.runtime.forecaster import loaded_model
from tests.support import FIXTURES, ROOT, assert_parity, make_frame, python, random_checkpoint

pytestmark = [
    pytest.mark.slow,  # each library takes seconds to compile
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
    ),
]


@pytest.fixture(scope="module")
def library(park, tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "park.so"
    report = build_library(park.pt, path, level=[80, 95], prefix="park")
    assert report["ran"]
    assert report["parity"]["real_windows"] > 100
    return path


@pytest.fixture(scope="module")
def inputs(park):
    return park.checkpoint.validation.exactly(700).inputs()


def test_it_gives_what_the_onnx_file_gives_whatever_the_batch(library, park, inputs):
    model = Forecaster.load(library, trust=True, threads=2)
    actual, expected = (loaded_model(one).runner(inputs) for one in (model, park.forecaster))
    for name in ("forecast", "lower", "upper"):
        assert_parity(actual[name], expected[name], park.checkpoint.scaler)
    alone = model.predict(inputs["history"][37], known=inputs["known"][37])
    np.testing.assert_array_equal(alone, actual["forecast"][37])
    assert model.predict(inputs["history"][:0], known=inputs["known"][:0]).shape == (0, 6, 1)
    frozen = inputs["history"][37].copy()
    frozen.flags.writeable = False
    np.testing.assert_array_equal(model.predict(frozen, known=inputs["known"][37]), alone)


@pytest.mark.parametrize(
    ("name", "value"),
    [("history", np.nan), ("history", -np.inf), ("history", 3e38), ("known", 99), ("known", 0.5)],
)
def test_a_bad_window_is_nan_alone_as_in_the_onnx_file(library, park, inputs, name, value):
    given = {key: one[:3].copy() for key, one in inputs.items()}
    given[name][1, 5, -1] = value
    for model in (Forecaster.load(library, trust=True), park.forecaster):
        made = loaded_model(model).runner(given)["forecast"]
        assert np.isfinite(made).mean((1, 2)).tolist() == [1, 0, 1]
        with pytest.raises(DataError, match="window 1"):
            model.predict(**given)


def test_threads_forks_and_pickles_agree(library, inputs):
    model = Forecaster.load(library, trust=True, threads=2)
    expected = model.predict(**inputs)
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: model.predict(**inputs), range(8)))
    made.append(pickle.loads(pickle.dumps(model)).predict(**inputs))
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    context.Process(target=lambda: queue.put(model.predict(**inputs))).start()
    for one in [*made, queue.get(timeout=60)]:
        np.testing.assert_array_equal(one, expected)


def test_it_needs_neither_onnxruntime_nor_torch(library):
    code = """if True:
        import sys
        from duet_export import Forecaster
        Forecaster.load(sys.argv[1], trust=True).self_test()
        print({"onnxruntime", "torch", "onnx", "pandas"} & set(sys.modules))
    """
    assert python(code, library) == "set()\n"


def test_every_command_takes_it(cli, library, park):
    park.future.to_csv("ahead.csv", index=False)
    assert (
        cli("predict", library, park.csv, "--future", "ahead.csv", "--trust").stdout.count("\n")
        == 7
    )
    report = json.loads(cli("compare", park.onnx, library, park.csv, "--json", "--trust").stdout)
    assert abs(report["change"]) < 1e-3
    assert "seasonal naive" in cli("evaluate", library, park.csv, "--trust").stdout
    assert "passes" in cli("verify", library, "--against", park.pt, "--trust").stdout
    assert "prefix: park" in cli("inspect", library).stdout
    assert "native" in cli("bench", library, "--trust", "--seconds", 0).stdout
    cli("triton", library, "-o", "models", fails="is a library")
    cli("calibrate", library, park.csv, "-o", "new.so", fails="duet-export native NEW.pt")


def test_code_is_opened_only_when_trusted_and_whole(cli, library, park, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: pytest.fail("it was opened"))
    content = library.read_bytes()
    for source in (library, content):
        with pytest.raises(ModelFileError, match="pass trust=True"):
            Forecaster.load(source)
    Path("m.onnx").write_bytes(content)
    cli("verify", "m.onnx", fails="--trust")
    flipped = content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
    for damaged in (flipped, content[:-20], content[:9000], content[:50] + content[51:], b""):
        Path("m.so").write_bytes(damaged)
        cli("verify", "m.so", "--trust", fails="damaged")
    metadata = ModelFile.read(library).metadata
    other = replace_fields(metadata, library=replace_fields(metadata.library, target="wasm"))
    Path("m.so").write_bytes(other.to_file(partial(framed, split_library(content)[0])))
    cli("verify", "m.so", "--trust", fails="was built for wasm")
    cli("verify", "libm.so", fails="cannot read libm.so")


def test_the_helpers_give_numpys_calendar_and_the_categories(library, park):
    c, model = ctypes.CDLL(str(library)), park.forecaster
    column = c.park_known_column(b"weather")
    assert (column, c.park_known_column(b"snow")) == (model.known.index("weather"), -1)
    names = park.checkpoint.schema.known[column].categories
    assert [c.park_category(column, name.encode()) for name in (*names, "x")] == [
        *range(len(names)),
        -1,
    ]
    times = [datetime(1899, 12, 20) + timedelta(hours=3571 * step) for step in range(600)]
    columns = {"temperature": [0] * 600, "weather": [names[0]] * 600, "holiday": [0] * 600}
    rows = np.zeros((600, len(model.known)), np.float32)
    for moment, row in zip(times, rows, strict=True):
        assert c.park_calendar(*moment.timetuple()[:5], row.ctypes) == 0
    np.testing.assert_array_equal(rows, model.encode_known(columns, times=times))
    assert [c.park_calendar(year, 2, 29, 0, 0, rows.ctypes) for year in (2000, 2100)] == [0, 2]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("kind", ["trained", "seasonal"])
def test_each_precision_gives_a_window_the_same_bits_in_any_batch(
    kind, precision, request, tmp_path
):
    files = request.getfixturevalue(kind)
    report = build_library(files.pt, tmp_path / "m.so", precision=precision)
    assert ("accuracy" in report) == (precision != "fp32")
    model = Forecaster.load(tmp_path / "m.so", trust=True)
    model.self_test()
    history = files.checkpoint.validation.exactly(37).history()
    together = model.predict(history)
    np.testing.assert_array_equal(together, [model.predict(one) for one in history])
    gaps = (together - files.forecaster.predict(history)) / files.checkpoint.scaler.std
    assert np.sqrt(np.square(gaps).mean()) < {"fp32": 1e-5, "fp16": 1e-3, "int8": 0.03}[precision]
    history[3, 5, 0] = np.nan
    made = loaded_model(model).runner({"history": history})["forecast"]
    spoiled = [] if files.checkpoint.config.reads_raw_windows else [3]
    assert np.flatnonzero(np.isnan(made).any((1, 2))).tolist() == spoiled
    np.testing.assert_array_equal(np.delete(made, 3, axis=0), np.delete(together, 3, axis=0))


def test_narrow_weights_that_lose_too_much_write_nothing(trained, tmp_path):
    with pytest.raises(ParityError):
        build_library(trained.pt, tmp_path / "m.so", precision="int8", max_rms=1e-5)
    assert list(tmp_path.iterdir()) == []


def test_a_new_file_at_the_same_path_is_the_new_model(tmp_path):
    made = []
    for seed in (0, 1):
        build_library(random_checkpoint(seed, channels=1), tmp_path / "m.so")
        made.append(Forecaster.load(tmp_path / "m.so", trust=True))
    first, second = (one.predict(np.arange(24.0)[:, None]) for one in made)
    assert np.abs(first - second).max() > 0.1


def test_names_stay_text(tmp_path):
    nasty = ('"); abort(); /*', "*/ ??/ \\", 'é\n#include "mask.h"')
    known = (Feature(nasty[0], "category", (*nasty, "duet_other")),)
    model = random_checkpoint(channels=3, known=known)
    build_library(
        replace(model, schema=replace_fields(model.schema, channels=nasty)),
        tmp_path / "m.so",
        prefix="p",
    )
    c = ctypes.CDLL(str(tmp_path / "m.so"))
    c.p_metadata.restype = ctypes.c_char_p
    assert tuple(json.loads(c.p_metadata())["table"]["channels"]) == nasty
    assert [c.p_category(0, name.encode()) for name in known[0].categories] == [0, 1, 2, 3]


def test_wrong_code_fails_the_gate_and_writes_nothing(tmp_path, monkeypatch):
    right = mask.half_fourier
    monkeypatch.setattr(mask, "half_fourier", lambda steps: (right(steps)[0],) * 2)
    with pytest.raises(ParityError, match="parity failed"):
        build_library(random_checkpoint(windows=50), tmp_path / "m.so")
    assert list(tmp_path.iterdir()) == []


def test_a_missing_or_failing_compiler_is_one_message(cli, trained, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    cli("native", trained.pt, "-o", "m.so", fails="cannot run the C compiler no-such-compiler")
    monkeypatch.setenv("CC", "cc -fno-such-flag")
    cli("native", trained.pt, "-o", "m.so", fails="failed with status 1")
    monkeypatch.setenv("CC", '"cc')
    cli("native", trained.pt, "-o", "m.so", fails="cannot read the command in CC")
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(compiler, "find_spec", lambda _: None)
    cli("native", trained.pt, "-o", "m.so", fails="no C compiler")
    cli("native", trained.pt, "-o", "m.wasm", "--for", "wasm", fails="needs ziglang")
    assert "NOT RUN" in cli("native", trained.pt, "--source", "c").stdout
    assert sorted(path.name for path in Path().rglob("*.*")) == ["duet.c", "duet.h"]


def test_mistakes_are_refused_before_anything_is_built(trained, tmp_path):
    (tmp_path / "own.h").write_text("int mine;")
    for error, phrase, arguments in (
        (ConfigError, "must end in .so", {"output": tmp_path / "m.onnx"}),
        (ConfigError, "prefix=", {"output": tmp_path / "m.so", "prefix": "1-a"}),
        (ConfigError, "must be one of", {"output": tmp_path / "m.so", "target": "riscv"}),
        (OutputError, "is no C file of", {"output": tmp_path / "own.so"}),
    ):
        with pytest.raises(error, match=phrase):
            build_library(trained.pt, **arguments)
    with pytest.raises(ConfigError, match="use duet-export onnx"):
        build_library(random_checkpoint(channels=65), tmp_path / "m.so")
    assert [path.name for path in tmp_path.iterdir()] == ["own.h"]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.pt")), ids=lambda p: f"{p.parent.name} {p.stem}"
)
def test_every_released_checkpoint_compiles(path, tmp_path):
    assert build_library(path, tmp_path / "m.so")["parity"]["tolerance_used"] < 1


@pytest.mark.parametrize(
    ("target", "compiler", "wanted", "unwanted"),
    [
        ("aarch64-macos", "clang", "-Wl,-install_name,@rpath/load.dylib", "-DCHOOSE_KERNEL"),
        ("x86_64-windows", "gcc", "-Wa,-muse-unaligned-vector-move", "-fPIC"),
        ("x86_64-windows", "ccache gcc-13", "-Wa,-muse-unaligned-vector-move", "-fPIC"),
        ("x86_64-windows", "w64-mingw32-gcc-posix.exe", "-Wa,-muse-unaligned-vector-move", "-fPIC"),
        ("x86_64-windows", "clang", "-shared", "-Wa,-muse-unaligned-vector-move"),
        ("x86_64-windows", "python -m ziglang cc", "-shared", "-Wa,-muse-unaligned-vector-move"),
    ],
)
def test_other_systems_get_the_flags_that_they_need(
    target, compiler, wanted, unwanted, monkeypatch
):
    words = set()

    def record(commands, folder):
        for command in commands:
            words.update(command)
            Path(folder, command[-1]).touch()

    monkeypatch.setattr("duet_export.native.compiler._run_together", record)
    compile_library(CSource("duet", "", "", "fp32", b""), target, compiler.split(), "load")
    assert f"load{suffix_for(target)}" in {Path(word).name for word in words}
    assert wanted in words
    assert unwanted not in words


@pytest.mark.parametrize(("portable", "compilations"), [(True, 5), (False, 1)])
def test_only_a_build_that_stays_here_uses_this_processors_instructions(
    portable, compilations, monkeypatch
):
    recorded = []

    def record(commands, folder):
        recorded.extend(commands)
        Path(folder, commands[-1][-1]).touch()

    monkeypatch.setattr("duet_export.native.compiler._run_together", record)
    compile_library(CSource("duet", "", "", "fp32", b""), "x86_64-linux", ["cc"], portable=portable)
    assert len(recorded) == compilations
    assert any("-march=native" in command for command in recorded) != portable


def test_sigterm_ends_the_compiler_at_once_and_leaves_nothing(tmp_path):
    random_checkpoint(channels=1).save(tmp_path / "m.pt")
    (tmp_path / "temporary").mkdir()
    # Like GCC, this compiler does its work in a child.
    script = tmp_path / "slow-cc"
    script.write_text(f"#!/bin/sh\nsleep 600 &\necho $! >> {tmp_path}/children\nwait\n")
    script.chmod(0o755)
    variables = os.environ | {"CC": str(script), "TMPDIR": str(tmp_path / "temporary")}
    command = [sys.executable, ROOT / "cli.py", "native", tmp_path / "m.pt"]
    children = tmp_path / "children"
    with subprocess.Popen(command, env=variables) as process:
        while process.poll() is None and not (children.exists() and children.read_text()):
            time.sleep(0.05)
        time.sleep(0.2)
        process.terminate()
        assert process.wait(timeout=60) != 0
    time.sleep(0.2)
    for child in children.read_text().split():
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE
    assert not list((tmp_path / "temporary").glob("duet-export-*"))
    assert not list(tmp_path.glob("*m.so*"))


@pytest.mark.parametrize("written", [{"output": "m.so"}, {"source": "."}])
def test_a_model_of_other_channels_is_kept(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_library(random_checkpoint(channels=1), **written)
    earlier = {path.name: path.read_bytes() for path in Path().iterdir()}
    build_library(random_checkpoint(channels=2), **written)
    for name, content in earlier.items():
        assert Path(name.replace(".", ".previous.")).read_bytes() == content
        assert Path(name).read_bytes() != content


def test_an_onnx_file_is_named_for_what_it_is(cli, trained):
    cli("native", trained.onnx, "-o", "m.so", fails="is an ONNX file, and this needs a checkpoint")


def test_a_compiler_on_windows_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr("duet_export.native.compiler.this_machine", lambda: "x86_64-windows")
    monkeypatch.setenv("CC", r'"C:\my tools\gcc.exe" -m64')
    assert find_compiler("x86_64-windows") == [r"C:\my tools\gcc.exe", "-m64"]


@pytest.mark.slow
@pytest.mark.parametrize("lookback", [4, 33, 34, 35, 60, 64])
def test_the_spectrum_is_right_however_often_the_window_folds(lookback, tmp_path):
    checkpoint = random_checkpoint(channels=9, lookback=lookback)
    assert build_library(checkpoint, tmp_path / "m.so")["parity"]["tolerance_used"] < 1


@pytest.mark.slow
def test_totals_of_a_high_level_and_windows_of_zeros_keep_their_digits(tmp_path):
    frame = make_frame(1500, names=("stops", "counter", "mains"))
    frame["stops"] += 3 - frame.stops.min()
    frame.loc[1020:1120, "stops"] = 0
    frame["counter"], frame["mains"] = 10_000.1, 50_000 + frame.mains / frame.mains.std()
    checkpoint = train(frame, horizon=96, lookback=48, epochs=0)
    export_onnx(checkpoint, tmp_path / "m.onnx")
    build_library(checkpoint, tmp_path / "m.so")
    history = checkpoint.validation.history()
    is_zero = ~history[..., 0].any(1)
    assert is_zero.any()
    exact = checkpoint.to_module().double()(torch.from_numpy(history[is_zero]).double())[1]
    for name in ("m.onnx", "m.so"):
        model = Forecaster.load(tmp_path / name, trust=True)
        made = model.predict_quantiles(history[is_zero], checkpoint.config.quantiles)
        np.testing.assert_allclose(made[..., 0], exact[..., 0].detach(), rtol=2e-5, atol=1e-7)

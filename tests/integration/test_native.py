"""The C source on random shapes, under both compilers and the sanitizers, and on other machines."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from duet_core import train
from duet_export import Forecaster, build_library, export_onnx
from duet_export.native.compiler import FLAGS
from duet_export.workflows.sample import known_sample
from tests.export.graph.raw_models import BODY, raw_checkpoint
from tests.support import (
    FEATURES,
    HEAD_ALONE,
    ROOT,
    SEASONAL,
    calibrated,
    load_case,
    random_checkpoint,
    shared,
)

pytestmark = pytest.mark.integration

WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Wundef", "-Werror"]
ZIG = [sys.executable, "-m", "ziglang", "cc"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Every buffer is on the heap at its exact size, so that the sanitizer sees any access past one.
DRIVER = r"""
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include "duet.h"
int main(void) {
    enum { BATCH = 29, INPUTS = DUET_LOOKBACK * DUET_CHANNELS };
    char *scratch = malloc(DUET_SCRATCH_BYTES + 1);
    float *history = malloc(4 * BATCH * INPUTS);
    size_t features = BATCH * (DUET_LOOKBACK + DUET_HORIZON) * DUET_KNOWN;
    float *known = malloc(4 * features + 1);
    float *outputs = malloc(4 * BATCH * DUET_ARRAYS * DUET_HORIZON * DUET_CHANNELS);
    memset(scratch, 0xff, DUET_SCRATCH_BYTES + 1);
    int wrong = duet_self_test(scratch + 1) || duet_forecast(0, NULL, NULL, NULL, NULL);
    for (int at = 0; at < BATCH * INPUTS; at++) history[at] = at % 7 ? 1 : 2;
    for (size_t at = 0; at != features; at++) known[at] = 1;
    wrong |= duet_forecast(BATCH, history, known, outputs, scratch + 1) != DUET_OK;
    for (size_t at = 0; at != features; at++) known[at] = at % 2 ? NAN : -3e38f;
    history[0] = INFINITY;
    int expected = DUET_READS_RAW_WINDOWS && DUET_KNOWN == 0 ? DUET_OK : DUET_BAD_WINDOW;
    wrong |= duet_forecast(BATCH, history, known, outputs, scratch + 1) != expected;
    for (size_t at = 0; at != features; at++) known[at] = 1;
    for (int at = 0; at < BATCH * INPUTS; at++)
        history[at] = at < INPUTS || at % 5 == 0 ? NAN : at % 3;
    expected = DUET_READS_RAW_WINDOWS ? DUET_NO_READING : DUET_BAD_WINDOW;
    wrong |= duet_forecast(BATCH, history, known, outputs, scratch + 1) != expected;
    wrong |= duet_forecast(1, NULL, known, outputs, scratch) != DUET_BAD_ARGUMENT;
    free(scratch), free(history), free(known), free(outputs);
    return wrong;
}
"""


def run(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


# The seeds from here on give models that read raw windows. The earlier ones give the other kinds.
FIRST_RAW_SEED = 13
SEEDS = range(22)
# This one has a body, so that its library has both int8 and fp16 layers.
RAW_INT8_SEED = 20


def random_raw_model(seed, between):
    """These seeds cover each pair of a body, a regression and a network, and no season at all."""
    index = seed - FIRST_RAW_SEED
    season = 1 if index == 1 else between(2, 30)
    settings = {"season": season, "lookback": between(3, 25 * season), "horizon": between(1, 50)}
    settings |= {"channels": 1 if index % 4 == 0 else between(2, 5), "sums": bool(between(0, 1))}
    settings |= {"non_negative": (None, None, True, False)[index % 4], "median": index % 2 == 0}
    if index % 3 == 0 and season > 1:
        settings |= {"long_season": 7 * season, "lookback": between(10, 23) * season}
    if index % 2:
        settings |= BODY | {"heads": between(1, 2), "channel_independent": bool(between(0, 1))}
    if index >= 2:
        settings |= {"known": FEATURES, "regression": index not in (3, 4), "known_level": index > 5}
        settings["network"] = index in (3, 5, 6)
    return raw_checkpoint(mean=5, windows=300, **settings)


def random_model(seed):
    random = np.random.default_rng(seed)

    def between(low, high):
        return int(random.integers(low, high + 1))

    if seed >= FIRST_RAW_SEED:
        return random_raw_model(seed, between)

    heads, experts = (1, 2, 3)[seed % 3], between(1, 5)
    settings = {"channels": 1 if seed % 4 == 0 else between(2, 26), "heads": heads}
    settings |= {"lookback": between(3, 70), "horizon": between(1, 35), "layers": between(1, 2)}
    settings |= {"width": heads * between(3, 25), "ff_width": between(1, 90), "experts": experts}
    settings |= {"top_k": between(1, experts), "router_width": between(2, 20)}
    settings |= {"known_width": between(2, 40), "activation": ("gelu", "relu")[between(0, 1)]}
    for flag in ("channel_independent", "window_units", "known_level", "non_negative"):
        settings[flag] = bool(between(0, 1))
    settings |= {"feed_forward": seed % 8 == 0, "known": FEATURES * (seed % 5 < 2)}
    settings |= {"quantiles": [0.05, 0.3, 0.5, 0.9], "sums": seed % 4 == 1} if seed % 2 else {}
    if seed >= 8:
        settings |= (HEAD_ALONE if seed % 2 else SEASONAL) | {"lookback": between(3, 300)}
        settings["season"] = between(1, 40)
    return calibrated(random_checkpoint(seed, mean=5, windows=300, **settings))


def precision_of(seed):
    """Random weights forecast nothing, so their MSE may change at will."""
    precision = ("fp32", "fp32", "int8", "fp32", "fp16")[seed % 5]
    if seed == RAW_INT8_SEED:
        precision = "int8"
    return {"precision": precision} | ({} if precision == "fp32" else {"max_mse_increase": 100})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_shape_passes_the_gate_the_warnings_and_the_sanitizers(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setenv("CC", " ".join(["gcc", *WARNINGS]))
    # Only a library has a kernel for each width of vector, and each may have its own warnings.
    report = build_library(
        random_model(seed), tmp_path / "m.so", source=tmp_path, level=[50, 80], **precision_of(seed)
    )
    assert report["ran"]
    (tmp_path / "main.c").write_text(DRIVER)
    width = ["-march=native"] if seed % 2 else []
    run("gcc", *SANITIZERS, *width, "main.c", "duet.c", "-lm", cwd=tmp_path)
    run(tmp_path / "a.out", env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})


@pytest.mark.parametrize("seed", [10, 18])
def test_vectors_of_sixteen_floats_are_right_on_any_processor(seed, tmp_path):
    """With this macro the source takes AVX-512's sizes, and GCC emulates vectors of that width."""
    build_library(random_model(seed), source=tmp_path, level=80)
    (tmp_path / "main.c").write_text(DRIVER)
    run("gcc", *SANITIZERS, "-D__AVX512F__", "main.c", "duet.c", "-lm", cwd=tmp_path)
    run(tmp_path / "a.out", env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})


@pytest.mark.parametrize("name", ["near_copies", "degenerate_inputs", "joint_channels"])
def test_the_authors_hard_cases_keep_their_masks(name, tmp_path):
    parity = build_library(load_case(name)[0], source=tmp_path)["parity"]
    assert [one for one in parity["boundary_windows"] if one["mask_flips"]] == []


@pytest.mark.parametrize("seed", [1, 4, 12, 18, RAW_INT8_SEED])
def test_clang_gives_no_warning_and_passes_the_gate(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", " ".join([*ZIG, "-target", "x86_64-linux-gnu.2.17", *WARNINGS]))
    report = build_library(random_model(seed), tmp_path / "m.so", level=80, **precision_of(seed))
    assert report["ran"]


@pytest.mark.parametrize("cpu", ["qemu64", "SandyBridge", "Haswell"])
def test_one_library_runs_on_old_processors(cpu, x86_program):
    assert run("qemu-x86_64", "-cpu", cpu, x86_program) == ""


@pytest.fixture(scope="module", params=[5, RAW_INT8_SEED])
def x86_program(request, tmp_path_factory):
    folder, seed = tmp_path_factory.mktemp("x86"), request.param
    build_library(random_model(seed), folder / "duet.so", level=80, **precision_of(seed))
    (folder / "main.c").write_text(DRIVER)
    run("gcc", "main.c", folder / "duet.so", cwd=folder)
    return folder / "a.out"


@pytest.mark.parametrize("seed", [5, RAW_INT8_SEED])
def test_arm_with_and_without_its_dot_product(seed, tmp_path):
    report = build_library(
        random_model(seed), tmp_path / "duet.so", target="aarch64-linux", **precision_of(seed)
    )
    assert not report["ran"]
    (tmp_path / "main.c").write_text(DRIVER)
    run(
        *ZIG,
        "-target",
        "aarch64-linux-gnu.2.17",
        "main.c",
        tmp_path / "duet.so",
        "-o",
        "a",
        cwd=tmp_path,
    )
    for cpu in ("cortex-a53", "neoverse-n1"):
        assert (
            run("qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu", tmp_path / "a") == ""
        )


def test_two_models_link_into_one_program(tmp_path):
    for seed, prefix in enumerate(("first", "test")):
        build_library(random_checkpoint(seed, channels=1 + seed), source=tmp_path, prefix=prefix)
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "test.h"\n'
        "static char scratch[FIRST_SCRATCH_BYTES + TEST_SCRATCH_BYTES];\n"
        "int main(void) { return first_self_test(scratch) || test_self_test(scratch); }\n"
    )
    run("cc", "-O1", "main.c", "first.c", "test.c", "-lm", cwd=tmp_path)
    assert run(tmp_path / "a.out") == ""


@pytest.fixture(scope="module")
def gappy_park(tmp_path_factory):
    """The default model with known values, and a short history with gaps and an outlier for it."""
    folder = tmp_path_factory.mktemp("gaps")
    files = SimpleNamespace(pt=folder / "m.pt", onnx=folder / "m.onnx")
    frame, files.future = known_sample(1000)
    known = ["temperature", "weather", "holiday"]
    train(frame, files.pt, horizon=6, known=known, calendar=True, epochs=0)
    export_onnx(files.pt, files.onnx)
    files.frame = frame[-200:].reset_index(drop=True).astype({"visitors": float})
    files.frame.loc[[20, 150, 151, 198], "visitors"] = np.nan
    files.frame.loc[170, "visitors"] *= 8
    return files


def assert_forecasts_the_park(actual, park):
    expected = Forecaster.load(park.onnx).predict_df(park.frame, future=park.future).visitors
    np.testing.assert_allclose(actual, expected, 0, 1e-4 * park.frame.visitors.std())


@pytest.mark.parametrize("kind", ["holiday_park", "gappy_park"])
def test_the_c_example(kind, request, tmp_path):
    park = request.getfixturevalue(kind)
    build_library(park.pt, source=tmp_path)
    example = ROOT / "examples/c/forecast.c"
    run("cc", *FLAGS, *WARNINGS, "-I.", example, "duet.c", "-lm", cwd=tmp_path)
    park.frame.to_csv(tmp_path / "past.csv", index=False)
    park.future.to_csv(tmp_path / "ahead.csv", index=False)
    printed = run(tmp_path / "a.out", "past.csv", "ahead.csv", cwd=tmp_path)
    assert_forecasts_the_park(np.array(printed.split(), float), park)


@pytest.mark.parametrize("kind", ["holiday_park", "gappy_park"])
def test_the_webassembly_example(kind, request, tmp_path):
    park = request.getfixturevalue(kind)
    build_library(park.pt, tmp_path / "m.wasm", target="wasm", level=80)
    rows = pd.concat([park.frame, park.future[:6]])
    given = rows[["temperature", "weather", "holiday"]].to_dict("list")
    given["times"] = rows.time.astype(str).tolist()
    given["visitors"] = json.loads(park.frame.visitors.to_json(orient="values"))
    (tmp_path / "r.json").write_text(json.dumps(given))
    example = ROOT / "examples/wasm/forecast.mjs"
    printed = run("node", example, tmp_path / "m.wasm", tmp_path / "r.json")
    assert_forecasts_the_park(json.loads(printed)["visitors"], park)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_seasonal_head_as_webassembly(seasonal, precision, tmp_path):
    build_library(seasonal.pt, tmp_path / "m.wasm", target="wasm", precision=precision)
    # The first channel has a gap, and the last has no value at all.
    history = seasonal.history[-60:].copy()
    history[40:45, 0] = np.nan
    history[:, 2] = np.nan
    columns = pd.DataFrame(history, columns=["a", "b", "c"]).replace(np.nan, None).to_dict("list")
    (tmp_path / "r.json").write_text(json.dumps(columns))
    example = ROOT / "examples/wasm/forecast.mjs"
    made = json.loads(run("node", example, tmp_path / "m.wasm", tmp_path / "r.json"))
    expected = seasonal.forecaster.predict(history)
    limit = 1e-4 if precision == "fp32" else 0.03
    np.testing.assert_allclose(made["a"], expected[:, 0], 0, limit * seasonal.frame.a.std())
    assert made["c"] == [None] * len(expected)


def test_the_gates_long_gap_passes_on_real_temperatures_at_a_long_horizon(tmp_path):
    """Levels that were blended in float32 missed the tolerance here, by a third."""
    table = shared("data", "as-found", "temps.csv")
    model = train(table, horizon=720, epochs=0, fill=True, split=(0.8, 0.2, 0))
    assert build_library(model, source=tmp_path)["parity"]["tolerance_used"] < 0.6

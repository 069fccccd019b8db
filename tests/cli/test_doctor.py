"""`doctor` passes a sound machine, and fails one whose backend is wrong or whose GPU is missing."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from duet_export import BackendError
from duet_export.backends.registry import open_model
from duet_export.cli import command
from duet_export.workflows import doctor, doctor_backends
from duet_export.workflows.doctor_model import load_doctor_model

BACKENDS = {backend.name: backend for backend in doctor_backends.BACKENDS}


@pytest.fixture
def machine_with(monkeypatch):
    """Pretend that a machine has these backends alone, and that it has a GPU or none."""

    def no_gpu(_):
        raise BackendError("cannot use cuda:0: no NVIDIA driver is usable")

    def pretend(*backends, gpu=False):
        monkeypatch.setattr(doctor, "BACKENDS", backends)
        monkeypatch.setattr(doctor, "gpu_name", (lambda _: "A GPU") if gpu else no_gpu)
        monkeypatch.setattr(doctor, "_SECONDS_TIMED", 0)
        monkeypatch.setattr(doctor, "_BATCHES", (1, 2))

    return pretend


def diagnose(*flags):
    """Return the report, once the exit code has been seen to agree with it."""
    result = CliRunner().invoke(command, ["doctor", "--json", *flags], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["passed"] else 1)
    return report


def statuses(report):
    return [(check["backend"], check["precision"], check["status"]) for check in report["checks"]]


def as_present(backend, **changes):
    return replace(backend, what_is_missing=lambda: None, **changes)


def test_the_shipped_model_has_every_block_of_todays_default():
    """If this fails, run: python scripts/write_doctor_model.py"""
    model, metadata = load_doctor_model()
    config = model.config
    assert config.reads_raw_windows
    assert config.has_mask
    assert config.has_regression
    assert config.has_known_network
    assert {feature.kind for feature in model.schema.known} == {"number", "category", "calendar"}
    assert any(window.absent for window in metadata.self_test.windows)


def test_present_backends_are_tested_and_timed_and_absent_ones_are_named(cli, machine_with):
    machine_with(BACKENDS["onnxruntime"], BACKENDS["pytorch"], BACKENDS["onnxruntime-cuda"])
    report = diagnose()
    assert statuses(report) == [
        ("onnxruntime", "fp32", "ok"),
        ("pytorch", "fp32", "ok"),
        ("onnxruntime-cuda", None, "absent"),
    ]
    for check in report["checks"][:2]:
        assert 0 < check["self_test"]["tolerance_used"] < 1
        assert check["p50_ms"].keys() == {"1", "2"}
    assert "'gpu' extra" in report["checks"][2]["detail"]
    assert "onnxruntime" in report["machine"]["versions"]
    text = cli("doctor", "--device", "cpu").stdout
    assert text.endswith("This machine can serve with: onnxruntime, pytorch\n")
    assert "onnxruntime-cuda" not in text


def test_a_backend_that_computes_wrongly_fails_and_hides_no_other(machine_with):
    def with_a_wrong_weight(export):
        model = export.shipped.model
        weights = {
            name: 1.01 * array if "bias" in name else array for name, array in model.weights.items()
        }
        shipped = export.shipped._replace(model=replace(model, weights=weights))
        return BACKENDS["onnxruntime"].export(replace(export, shipped=shipped))

    wrong = replace(BACKENDS["onnxruntime"], name="wrong", export=with_a_wrong_weight)
    machine_with(wrong, BACKENDS["onnxruntime"])
    report = diagnose()
    assert statuses(report) == [("wrong", "fp32", "wrong"), ("onnxruntime", "fp32", "ok")]
    assert "self-test failed" in report["checks"][0]["detail"]
    assert report["problems"] == ["wrong is installed, and does not work"]


def test_a_compiler_that_fails_is_wrong_and_not_absent(machine_with, monkeypatch):
    monkeypatch.setenv("CC", "false")
    machine_with(BACKENDS["native"])
    (check,) = diagnose()["checks"]
    assert check["status"] == "wrong"
    assert "the C compiler false failed" in check["detail"]


def test_a_package_that_cannot_be_imported_is_wrong(machine_with):
    def broken():
        raise OSError("libcudnn.so.9: cannot open shared object file")

    machine_with(replace(BACKENDS["pytorch-cuda"], what_is_missing=broken), BACKENDS["onnxruntime"])
    report = diagnose()
    assert not report["passed"]
    assert report["checks"][0]["detail"].startswith("OSError: libcudnn")


def test_a_missing_gpu_is_an_error_only_where_one_is_asked_for(machine_with):
    machine_with(BACKENDS["onnxruntime"], as_present(BACKENDS["tensorrt"]))
    report = diagnose()
    assert report["passed"]
    assert statuses(report)[1] == ("tensorrt", None, "not run")
    assert diagnose("--device", "cuda")["problems"] == [report["no_gpu_because"]]


def test_a_gpu_that_no_backend_can_use_is_an_error_where_one_is_asked_for(machine_with):
    unsupported = as_present(BACKENDS["tensorrt-rtx"], why_unsupported=lambda _: "too old")
    machine_with(BACKENDS["onnxruntime"], unsupported, gpu=True)
    assert diagnose()["passed"]
    assert diagnose("--device", "cuda:1")["problems"] == ["no backend works on cuda:1"]


def test_the_graphs_for_a_gpu_pass_their_self_test_in_both_precisions(machine_with, monkeypatch):
    """The CPU stands in for the GPU, so a failure on a real one is that machine's."""
    machine_with(as_present(BACKENDS["onnxruntime-cuda"]), gpu=True)
    monkeypatch.setattr(doctor, "open_model", lambda file, _: open_model(file, "cpu"))
    report = diagnose("--device", "cuda")
    assert [status for *_, status in statuses(report)] == ["ok", "ok"]
    exact, rounded = (check["self_test"]["max_error"] for check in report["checks"])
    assert exact < rounded


def test_a_machine_with_no_backend_cannot_serve(machine_with):
    machine_with(replace(BACKENDS["native"], what_is_missing=lambda: "install a compiler"))
    assert diagnose()["problems"] == ["no backend works"]

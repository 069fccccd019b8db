"""Other people's platforms, each with its real package."""

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("kind", ["trained", "seasonal"])
def test_the_openvino_provider(environment, kind, request, tmp_path):
    code = """if True:
        import sys, numpy, onnxruntime
        from duet_export import Forecaster
        options = onnxruntime.SessionOptions()
        options.enable_profiling = True
        settings = {"device_type": "CPU", "precision": "FP32"}
        providers = [("OpenVINOExecutionProvider", settings)]
        model = Forecaster.load(sys.argv[1], providers=providers, session_options=options)
        history = numpy.random.default_rng(0).normal(20, 3, (3, model.lookback, 3))
        gap = numpy.abs(model.predict(history) - Forecaster.load(sys.argv[1]).predict(history))
        print(gap.max() < 1e-3)
    """
    executable = environment("openvino") / "bin/python"
    path = request.getfixturevalue(kind).onnx
    assert python(code, path, executable=executable, cwd=tmp_path) == "True\n"
    assert any("OpenVINOExecutionProvider" in one.read_text() for one in tmp_path.glob("*.json"))


def test_a_file_comes_back_whole_from_mlflow(environment, seasonal, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    code = """if True:
        import sys, mlflow, numpy, onnx
        from duet_export import Forecaster
        mlflow.set_tracking_uri("sqlite:///runs.db")
        with mlflow.start_run():
            logged = mlflow.onnx.log_model(
                onnx.load(sys.argv[1]), name="duet", save_as_external_data=False,
                pip_requirements=["duet-export[cpu]"],
            )
        folder = mlflow.artifacts.download_artifacts(logged.model_uri)
        before, after = Forecaster.load(sys.argv[1]), Forecaster.load(f"{folder}/model.onnx")
        after.self_test()
        history = numpy.ones((1, before.lookback, 3), "float32")
        served = mlflow.pyfunc.load_model(logged.model_uri).predict({"history": history})
        numpy.testing.assert_allclose(served["forecast"], before.predict(history), 1e-5)
        print(after.checksum == before.checksum)
    """
    executable = environment("mlflow") / "bin/python"
    assert python(code, seasonal.onnx, executable=executable, cwd=tmp_path).endswith("True\n")


def test_the_notebook_runs_and_was_saved_with_its_outputs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    saved = [len(cell.outputs) for cell in notebook.cells if cell.cell_type == "code"]
    assert all(saved)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert (tmp_path / "visitors.onnx").exists()

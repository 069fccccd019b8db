import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from duet_export import Forecaster, export_onnx, write_triton_repository
from tests.export.backends.stand_ins import write_stand_in_engine
from tests.support import FIXTURES, histories

pytestmark = pytest.mark.integration
grpc, http = (pytest.importorskip(f"tritonclient.{name}") for name in ("grpc", "http"))
from tritonclient.utils import InferenceServerException  # noqa: E402

from tests.integration.triton_server import infer, serving  # noqa: E402


@pytest.fixture(scope="module")
def server(environment, trained, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("triton")
    repository = scratch / "models"
    export_onnx(trained.pt, scratch / "m.onnx", precision="int8")
    for model in (scratch / "m.onnx", trained.onnx):
        write_triton_repository(model, repository, backend="python", queue_delay_us=200_000)
    with serving(environment("triton"), repository, scratch) as running:
        running.client.load_model("m")
        running.repository, running.first = repository, Forecaster.load(scratch / "m.onnx")
        yield running


@pytest.mark.parametrize("protocol", [http, grpc])
def test_both_protocols_and_both_versions_match_forecaster(server, trained, protocol):
    client = protocol.InferenceServerClient(server.http if protocol is http else server.grpc)
    history = histories(trained.checkpoint, 5)
    for version, model in (("", trained.forecaster), ("1", server.first)):
        actual = infer(protocol, client, "m", history, version)
        np.testing.assert_allclose(actual, model.predict(history), rtol=1e-6)
    names = server.client.get_model_config("m")["parameters"]["channels"]["string_value"]
    assert json.loads(names) == ["a", "b", "c"]


def test_concurrent_clients_are_batched_and_bad_requests_fail_alone(server, trained):
    requests = [histories(trained.checkpoint, 1 + seed % 3, seed) for seed in range(18)]
    requests[5][0, 3, 1] = np.nan
    requests[11] = requests[11][:, 1:]
    together = threading.Barrier(len(requests))

    def send(history):
        client = grpc.InferenceServerClient(server.grpc)
        client.is_server_live()
        together.wait()
        try:
            return infer(grpc, client, "m", np.ascontiguousarray(history))
        except InferenceServerException as error:
            return str(error)

    def executions():
        (statistics,) = server.client.get_inference_statistics("m", "2")["model_stats"]
        return statistics["execution_count"]

    before = executions()
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(send, requests))
    assert 1 <= executions() - before <= 8
    assert "holds nan" in answers[5]
    assert "unexpected shape" in answers[11]
    for index in set(range(18)) - {5, 11}:
        np.testing.assert_allclose(
            answers[index], trained.forecaster.predict(requests[index]), rtol=1e-6
        )


@pytest.mark.parametrize("kind", ["cpu", "cuda", "engine"])
def test_the_other_backends_configurations_parse(server, trained, tmp_path, kind):
    model, device = trained.onnx, kind
    if kind == "engine":
        model, device = write_stand_in_engine(trained.onnx, tmp_path / "m.engine"), "cuda"
    write_triton_repository(model, server.repository, name=kind, device=device)

    def log_of_loading():
        start = len(server.log.read_text())
        with pytest.raises(InferenceServerException) as caught:
            server.client.load_model(kind)
        return server.log.read_text()[start:] + str(caught.value)

    # This server has no such backend and no GPU, so it parses the file and can go no further.
    log = log_of_loading()
    assert "Error parsing" not in log
    assert "unable to find backend library" in log or "invalid or unsupported gpu id" in log, log
    with (server.repository / kind / "config.pbtxt").open("a") as config:
        config.write("no_such_field: 1\n")
    assert "Error parsing" in log_of_loading()


def test_a_released_repository_still_serves_and_takes_a_new_version(server, trained):
    released, folder = FIXTURES / "format-1", server.repository / "released"
    (folder / "1").mkdir(parents=True)
    shutil.copy(released / "triton/config.pbtxt", folder)
    shutil.copy(released / "triton/model.py", folder / "1")
    shutil.copy(released / "fp32.onnx", folder / "1/model.onnx")
    client, history = grpc.InferenceServerClient(server.grpc), histories(trained.checkpoint, 2)
    expected = Forecaster.load(released / "fp32.onnx").predict(history)
    server.client.load_model("released")
    np.testing.assert_allclose(infer(grpc, client, "released", history), expected, rtol=1e-6)

    write_triton_repository(trained.onnx, server.repository, name="released", backend="python")
    server.client.load_model("released")
    np.testing.assert_allclose(infer(grpc, client, "released", history, "1"), expected, rtol=1e-6)


def test_known_values_go_in_and_bounds_come_out(server, park):
    write_triton_repository(park.onnx, server.repository, name="park", backend="python")
    server.client.load_model("park")
    rows = len(park.history)
    history, known = park.history[None, -24:], park.known[None, rows - 24 : rows + 6]
    tensors = []
    for name, array in (("history", history), ("known", known)):
        tensors.append(grpc.InferInput(name, array.shape, "FP32"))
        tensors[-1].set_data_from_numpy(array.astype(np.float32))
    answer = grpc.InferenceServerClient(server.grpc).infer("park", tensors)
    lower, upper = park.forecaster.predict_interval(history, 95, known=known)
    expected = park.forecaster.predict(history, known=known)
    np.testing.assert_allclose(answer.as_numpy("forecast"), expected, 1e-5, 1e-3)
    np.testing.assert_allclose(answer.as_numpy("lower")[:, 1], lower, 1e-5, 1e-3)
    np.testing.assert_allclose(answer.as_numpy("upper")[:, 1], upper, 1e-5, 1e-3)


def test_the_seasonal_head_is_served_with_gaps_and_a_dead_channel(server, seasonal):
    write_triton_repository(seasonal.onnx, server.repository, name="seasonal", backend="python")
    server.client.load_model("seasonal")
    history, client = histories(seasonal.checkpoint, 2), grpc.InferenceServerClient(server.grpc)
    history[0, :40] = np.nan
    history[1, :, 2] = np.nan
    tensor = grpc.InferInput("history", history.shape, "FP32")
    tensor.set_data_from_numpy(history)
    answer = client.infer("seasonal", [tensor])
    forecast = answer.as_numpy("forecast")
    assert np.isnan(forecast).any(axis=1).tolist() == [[False] * 3, [False, False, True]]
    np.testing.assert_allclose(forecast, seasonal.forecaster.predict(history), 1e-5)

    # A client finds a quantile by the config, and not by a place that it has learned.
    listed = server.client.get_model_config("seasonal")["parameters"]["quantiles"]["string_value"]
    upper = answer.as_numpy("quantiles")[:, json.loads(listed).index(0.9)]
    np.testing.assert_allclose(upper, seasonal.forecaster.predict_interval(history, 80)[1], 1e-5)

"""Triton's throughput with and without dynamic batching, on loopback.

.ci/environments && python -m benchmarks.triton
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as grpc

from benchmarks import results
from benchmarks.shapes import make_checkpoint
from duet_export import export_onnx, write_triton_repository
from tests.integration.triton_server import infer, serving

# So many clients each send one window at a time, which gives the server requests to batch.
CLIENTS = 16
SECONDS = 3
ROUNDS = 3

# The same file is served under each of these names, with its largest batch.
MAX_BATCHES = {"unbatched": 1, "batched": 64}


def throughput(address: str, name: str, history: np.ndarray) -> float:
    """Return how many requests a second one model answers."""
    began = time.perf_counter()

    def count_answers(_client: int) -> int:
        connection = grpc.InferenceServerClient(address)
        answers = 0
        while time.perf_counter() < began + SECONDS:
            infer(grpc, connection, name, history)
            answers += 1
        return answers

    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = sum(pool.map(count_answers, range(CLIENTS)))
    return answers / (time.perf_counter() - began)


def measure(folder: Path) -> list[results.Row]:
    """Serve the `etth1` shape from `folder`, and time its two models in turns."""
    checkpoint = make_checkpoint("etth1")
    path = folder / "m.onnx"
    repository = folder / "models"
    export_onnx(checkpoint, path)
    for name, max_batch in MAX_BATCHES.items():
        write_triton_repository(path, repository, name=name, backend="python", max_batch=max_batch)

    history = checkpoint.validation[:1].history()
    with serving(Path(".envs/triton").resolve(), repository, folder) as server:
        rates: dict[str, list[float]] = {}
        for name in MAX_BATCHES:
            server.client.load_model(name)
            rates[name] = []
        for _ in range(ROUNDS):
            for name in MAX_BATCHES:
                rates[name].append(throughput(server.grpc, name, history))

        rows = []
        for name in MAX_BATCHES:
            (counts,) = server.client.get_inference_statistics(name)["model_stats"]
            mean_batch = counts["inference_count"] / counts["execution_count"]
            rate = float(np.median(rates[name]))
            rows.append({"model": name, "requests/s": rate, "mean batch": mean_batch})
    return rows


def main() -> None:
    """Measure, and keep the results."""
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(Path(folder))
    results.show(rows)
    results.save("triton", rows, 1, ("model",))


if __name__ == "__main__":
    main()

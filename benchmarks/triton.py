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

CLIENTS, SECONDS, ROUNDS = 16, 3, 3


def throughput(address: str, name: str, history: np.ndarray) -> float:
    def client(_: int) -> int:
        connection, count = grpc.InferenceServerClient(address), 0
        while time.perf_counter() < start + SECONDS:
            infer(grpc, connection, name, history)
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.perf_counter() - start)


def main(folder: Path) -> None:
    checkpoint, limits = make_checkpoint("etth1"), {"unbatched": 1, "batched": 64}
    export_onnx(checkpoint, folder / "m.onnx")
    for name, limit in limits.items():
        options = {"name": name, "backend": "python", "max_batch": limit}
        write_triton_repository(folder / "m.onnx", folder / "models", **options)
    history = checkpoint.validation[:1].history()
    with serving(Path(".envs/triton").resolve(), folder / "models", folder) as server:
        for name in limits:
            server.client.load_model(name)
        rates = [[throughput(server.grpc, name, history) for name in limits] for _ in range(ROUNDS)]
        rows = []
        for name, rate in zip(limits, np.median(rates, 0), strict=True):
            (counts,) = server.client.get_inference_statistics(name)["model_stats"]
            mean_batch = counts["inference_count"] / counts["execution_count"]
            rows.append({"model": name, "requests/s": float(rate), "mean batch": mean_batch})
    results.show(rows)
    results.save("triton", rows, 1, ("model",))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as _folder:
        main(Path(_folder))

"""Triton's Python backend around Forecaster. It is copied into a repository as model.py.

A repository outlives the release that wrote it, so this file uses the public interface alone.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from duet_export import DuetError, Forecaster

Tensors = dict[str, Any]  # Each array is under its tensor's name, and its first axis is the batch.


class TritonPythonModel:
    """The class that Triton's Python backend looks for."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the model beside this file, and run its self-test."""
        folder = Path(__file__).parent
        is_engine = (folder / "model.plan").exists()
        path = folder / ("model.plan" if is_engine else "model.onnx")
        device = "cpu"
        if arguments["model_instance_kind"] == "GPU":
            device = f"cuda:{arguments['model_instance_device_id']}"

        stored = json.loads(arguments["model_config"])["parameters"]
        parameters = {key: value["string_value"] for key, value in stored.items()}
        self.levels = json.loads(parameters.get("levels", "[]"))
        self.gives_sums = "sum_quantiles" in parameters

        self.forecaster = Forecaster.load(path, device=device, threads=int(parameters["threads"]))
        self.input_names = ["history", "known"] if self.forecaster.known else ["history"]
        self.forecaster.self_test()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Forecast the requests as one batch. If that fails, each is tried alone."""
        inputs_of_requests = [self._inputs_of(request) for request in requests]
        batch = {
            name: np.concatenate([inputs[name] for inputs in inputs_of_requests])
            for name in self.input_names
        }
        try:
            outputs = self._run(batch)
        except DuetError:
            return [self._answer_alone(inputs) for inputs in inputs_of_requests]
        responses = []
        start = 0
        for inputs in inputs_of_requests:
            stop = start + len(inputs["history"])
            responses.append(_response(outputs, slice(start, stop)))
            start = stop
        return responses

    def finalize(self) -> None:
        """Free the model."""
        self.forecaster.close()

    def _inputs_of(self, request: Any) -> Tensors:
        return {
            name: triton.get_input_tensor_by_name(request, name).as_numpy()
            for name in self.input_names
        }

    def _run(self, inputs: Tensors) -> Tensors:
        """Run the model once, and return every tensor that the config declares."""
        forecast = self.forecaster.predict_all(level=self.levels or None, **inputs)
        outputs: Tensors = {"forecast": forecast.point}
        quantiles = self.forecaster.quantiles
        if quantiles:
            outputs["quantiles"] = np.stack([forecast.quantiles[q] for q in quantiles], axis=1)
        if self.gives_sums:
            outputs["sum_quantiles"] = np.stack([forecast.sums[q] for q in quantiles], axis=1)
        if self.levels:
            bands = [forecast.interval(level) for level in self.levels]
            outputs["lower"] = np.stack([lower for lower, _ in bands], axis=1)
            outputs["upper"] = np.stack([upper for _, upper in bands], axis=1)
        return outputs

    def _answer_alone(self, inputs: Tensors) -> Any:
        """Answer one request, so that a bad one fails no other."""
        try:
            return _response(self._run(inputs), slice(None))
        except DuetError as error:
            is_bad_input = isinstance(error, ValueError)
            code = triton.TritonError.INVALID_ARG if is_bad_input else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))


def _response(outputs: Tensors, windows: slice) -> Any:
    tensors = [
        triton.Tensor(name, np.ascontiguousarray(array[windows])) for name, array in outputs.items()
    ]
    return triton.InferenceResponse(tensors)

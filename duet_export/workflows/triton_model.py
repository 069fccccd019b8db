"""Triton's Python backend around Forecaster. Copied into a repository as model.py."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from duet_export import DuetError, Forecaster


class TritonPythonModel:
    """The class that Triton's Python backend looks for."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the model beside this file, and run its self-test."""
        folder = Path(__file__).parent
        model = next(p for p in (folder / "model.onnx", folder / "model.plan") if p.exists())
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        parameters = json.loads(arguments["model_config"])["parameters"]
        threads = int(parameters["threads"]["string_value"])
        self.levels = json.loads(parameters.get("levels", {}).get("string_value", "[]"))
        self.quantiles = [name for name in ("quantiles", "sum_quantiles") if name in parameters]
        self.forecaster = Forecaster.load(model, device=device, threads=threads)
        self.inputs = ["history", "known"] if self.forecaster.known else ["history"]
        self.forecaster.self_test()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Forecast the requests as one batch, or one by one if any is bad."""
        tensor = triton.get_input_tensor_by_name
        each = [{name: tensor(one, name).as_numpy() for name in self.inputs} for one in requests]
        try:
            outputs = self._run(
                {name: np.concatenate([one[name] for one in each]) for name in self.inputs}
            )
        except DuetError:
            # One at a time, so that a bad request fails alone.
            return [self._alone(inputs) for inputs in each]
        ends = np.cumsum([0] + [len(inputs["history"]) for inputs in each])
        return [_response(outputs, slice(start, stop)) for start, stop in pairwise(ends)]

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        outputs = {"forecast": self.forecaster.predict(**inputs)}
        for name in self.quantiles:
            outputs[name] = self.forecaster.predict_quantiles(sums=name != "quantiles", **inputs)
        if self.levels:
            bounds = [self.forecaster.predict_interval(level=one, **inputs) for one in self.levels]
            outputs["lower"], outputs["upper"] = (
                np.stack(side, 1) for side in zip(*bounds, strict=True)
            )
        return outputs

    def _alone(self, inputs: dict[str, Any]) -> Any:
        try:
            return _response(self._run(inputs), slice(None))
        except DuetError as error:
            bad_input = isinstance(error, ValueError)
            code = triton.TritonError.INVALID_ARG if bad_input else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    def finalize(self) -> None:
        """Free the model."""
        self.forecaster.close()


def _response(outputs: dict[str, Any], windows: slice) -> Any:
    tensors = [triton.Tensor(name, array[windows]) for name, array in outputs.items()]
    return triton.InferenceResponse(tensors)

"""Triton's Python backend around Forecaster. Copied into a repository as model.py."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from duet_export import DuetError, Forecaster


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(__file__).parent
        model = next(p for p in (folder / "model.onnx", folder / "model.plan") if p.exists())
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        threads = json.loads(arguments["model_config"])["parameters"]["threads"]["string_value"]
        self.forecaster = Forecaster.load(model, device=device, threads=int(threads))
        self.forecaster.self_test()

    def execute(self, requests: list[Any]) -> list[Any]:
        histories = [triton.get_input_tensor_by_name(r, "history").as_numpy() for r in requests]
        try:
            forecast = self.forecaster.predict(np.concatenate(histories))
        except DuetError:
            # One at a time, so that a bad request fails alone.
            return [self._alone(history) for history in histories]
        ends = np.cumsum([len(history) for history in histories])[:-1]
        return [_response(part) for part in np.split(forecast, ends)]

    def _alone(self, history: Any) -> Any:
        try:
            return _response(self.forecaster.predict(history))
        except DuetError as error:
            bad_input = isinstance(error, ValueError)
            code = triton.TritonError.INVALID_ARG if bad_input else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))

    def finalize(self) -> None:
        self.forecaster.close()


def _response(forecast: Any) -> Any:
    return triton.InferenceResponse([triton.Tensor("forecast", forecast)])

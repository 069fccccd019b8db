"""Inference speed at every shape, against eager PyTorch, three peers and the machine's limit.

python -m benchmarks.speed [--device cuda] [--shape NAME]... [--no-peers] [--runner NAME]...
python -m benchmarks.speed --rivals FOLDER   # Other forecasters on ETTh1.csv; see rivals.py.

A run's rows join those of earlier runs on the same machine. So a slow shape can be timed in parts,
each with its own `--runner`. The baseline is timed in every part.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from benchmarks import results
from benchmarks.shapes import NAMES, flops, make_checkpoint
from benchmarks.timing import OPENVINO, medians_and_limit, openvino_runner
from duet_core import Checkpoint
from duet_core.devices import available_threads
from duet_core.model.devices import torch_device, without_tf32
from duet_export import DuetError, Forecaster, build_engine, build_library, export_onnx
from duet_export.backends.gpu.cuda_runner import CudaRunner
from duet_export.backends.pytorch import TorchProgram, captured_model, eager_model, reference_model
from duet_export.backends.runner import LoadedModel, TimedOnGpu
from duet_export.reference.self_test import describe
from duet_export.runtime.forecaster import loaded_model
from duet_export.workflows.latency import usual_batches, wall_clock

_BASELINE = "baseline"
_PRECISIONS = ("fp32", "fp16", "int8")

# A forecast whose RMS distance from the baseline's is above this, in scaled units, is wrong. Even
# int8's rounding stays far below it.
_WRONG_RMS = 0.1


class Contender(NamedTuple):
    """One way to run a shape."""

    name: str
    # This returns a `Forecaster`, a `LoadedModel`, or a function from inputs to the forecast.
    make: Callable[[], Any]
    batch: int | None = None  # An engine is timed only at the batch that it was tuned for.


def compiled_cuda_graph(checkpoint: Checkpoint, device: str, batches: Sequence[int]) -> LoadedModel:
    """Return the eager model through torch.compile, captured at these batch sizes."""
    metadata = describe(checkpoint)
    module = checkpoint.raw_module().requires_grad_(False)
    module.compile(dynamic=False)
    runner = CudaRunner(TorchProgram(module), device, metadata.signature, list(batches))
    return LoadedModel(runner, metadata, device)


@dataclass(frozen=True)
class Forms:
    """Makes the forms of one checkpoint. Their files go into `folder`."""

    checkpoint: Checkpoint
    folder: Path
    device: str
    threads: int

    def ours(self) -> list[Contender]:
        """List the baseline, and every form of ours that suits the device."""
        baseline = Contender(_BASELINE, partial(reference_model, self.checkpoint, self.device))
        return [baseline, *(self._ours_on_cpu() if self.device == "cpu" else self._ours_on_gpu())]

    def peers(self) -> list[Contender]:
        """List the other compilers and runtimes."""
        peers = [
            Contender("torch.compile", self._torch_compile),
            Contender("aotinductor", self._aot_inductor),
        ]
        if self.device == "cpu":
            peers += [Contender(name, partial(self._openvino, name)) for name in OPENVINO]
        return peers

    def _ours_on_cpu(self) -> list[Contender]:
        forms = [Contender("our eager", partial(eager_model, self.checkpoint))]
        for precision in _PRECISIONS:
            forms.append(Contender(f"native {precision}", partial(self._library, precision)))
        # On a CPU, ONNX Runtime has few fp16 kernels, so that precision is only for GPUs.
        for precision in ("fp32", "int8"):
            forms.append(Contender(precision, partial(self._onnx, precision)))
        return forms

    def _ours_on_gpu(self) -> list[Contender]:
        batches = usual_batches(self.checkpoint.config.channels)
        compiled = partial(compiled_cuda_graph, self.checkpoint, self.device, batches)
        forms = [
            Contender("cuda graph", partial(captured_model, self.checkpoint, self.device)),
            Contender("cuda graph, compiled", compiled),
        ]
        for precision in ("fp32", "fp16"):
            forms.append(Contender(f"onnxruntime {precision}", partial(self._onnx, precision)))
        for precision in _PRECISIONS:
            for batch in batches:
                engine = partial(self._engine, precision, batch)
                forms.append(Contender(f"tensorrt {precision} for {batch}", engine, batch))
        return forms

    def _onnx_file(self, precision: Any) -> Path:
        path = self.folder / f"{precision}.onnx"
        if not path.exists():
            export_onnx(self.checkpoint, path, precision=precision)
        return path

    def _onnx(self, precision: str) -> Forecaster:
        return Forecaster.load(self._onnx_file(precision), device=self.device, threads=self.threads)

    def _library(self, precision: Any) -> Forecaster:
        path = self.folder / "model.so"
        build_library(self.checkpoint, path, precision=precision)
        return Forecaster.load(path, threads=self.threads, trust=True)

    def _engine(self, precision: Any, batch: int) -> Forecaster:
        path = self.folder / "model.engine"
        build_engine(
            self.checkpoint,
            path,
            precision=precision,
            device=self.device,
            opt_batch=batch,
            max_batch=batch,
        )
        return Forecaster.load(path, device=self.device)

    def _openvino(self, name: str) -> Callable[..., Any]:
        precision, hint = OPENVINO[name]
        return openvino_runner(self._onnx_file(precision), self.threads, hint)

    def _torch_compile(self) -> LoadedModel:
        torch.compiler.reset()
        module = self.checkpoint.module(reference=True)
        module.compile()
        return reference_model(self.checkpoint, self.device, module)

    def _aot_inductor(self) -> Callable[..., Any]:
        """Export the public module with a dynamic batch, and compile it ahead of time."""
        module = self.checkpoint.to_module().to(self.device).requires_grad_(False)

        def on_device(inputs: dict[str, np.ndarray]) -> tuple[torch.Tensor, ...]:
            return tuple(torch.from_numpy(array).to(self.device) for array in inputs.values())

        # An example of one window would fix the batch at 1.
        example = on_device(self.checkpoint.validation.drawn(2).inputs())
        dynamic_batch = [{0: torch.export.Dim.DYNAMIC} for _ in example]
        program = torch.export.export(module, example, dynamic_shapes=dynamic_batch)
        package = str(self.folder / "aoti.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=package)
        compiled = torch._inductor.aoti_load_package(package)

        def forecast(**inputs: np.ndarray) -> np.ndarray:
            outputs = compiled(*on_device(inputs))
            point = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            return point.cpu().numpy()

        return forecast


@dataclass(frozen=True)
class Race:
    """The command's options, and the timings that they describe."""

    device: str
    peers: bool
    only: Sequence[str]
    seconds: float
    rounds: int

    def time_shape(self, shape: str) -> list[results.Row]:
        """Make each contender of a shape, and time them side by side at each usual batch."""
        checkpoint = make_checkpoint(shape)
        made = {}
        with tempfile.TemporaryDirectory() as folder:
            forms = Forms(checkpoint, Path(folder), self.device, available_threads())
            for contender in self._chosen(forms):
                try:
                    made[contender] = contender.make()
                except (DuetError, RuntimeError, ImportError) as error:
                    click.echo(f"{shape}: no {contender.name}: {error}", err=True)
        rows = []
        for batch in usual_batches(checkpoint.config.channels):
            models = {
                contender.name: model
                for contender, model in made.items()
                if contender.batch in (None, batch)
            }
            rows += self._time_batch(shape, checkpoint, models, batch)
        return rows

    def _chosen(self, forms: Forms) -> list[Contender]:
        contenders = forms.ours() + (forms.peers() if self.peers else [])
        if not self.only:
            return contenders
        names = [contender.name for contender in contenders]
        if unknown := set(self.only) - set(names):
            raise click.UsageError(f"no runner {unknown.pop()!r}; there are {', '.join(names)}")
        return [contender for contender in contenders if contender.name in (_BASELINE, *self.only)]

    def _time_batch(
        self, shape: str, checkpoint: Checkpoint, models: dict[str, Any], batch: int
    ) -> list[results.Row]:
        inputs = checkpoint.validation.drawn(batch).inputs()
        calls = {name: _as_call(model, inputs) for name, model in models.items()}
        timers = {name: wall_clock(call) for name, call in calls.items()}
        for name, model in models.items():
            if runner := _gpu_runner(model):
                timers[f"{name} device"] = partial(runner.device_seconds, batch)
        threads = available_threads()
        medians, limit = medians_and_limit(timers, self.device, threads, self.seconds, self.rounds)

        expected = calls[_BASELINE]()
        rows = []
        for name, call in calls.items():
            error = (call() - expected) / checkpoint.scaler.std
            rms = float(np.sqrt(np.square(error).mean()))
            if np.isnan(rms) or rms >= _WRONG_RMS:
                click.echo(f"{shape}: {name} is off by {rms:.3g} RMS, so it has no row", err=True)
                continue
            row = {"shape": shape, "batch": batch, "runner": name, "ms": 1e3 * medians[name]}
            if f"{name} device" in medians:
                row["device ms"] = 1e3 * medians[f"{name} device"]
            row["speed-up"] = medians[_BASELINE] / medians[name]
            row["of limit"] = batch * flops(checkpoint.config) / limit / medians[name]
            row["limit GFLOP/s"] = limit / 1e9
            row["rms error"] = rms
            rows.append(row)
        return rows


def _as_call(model: Any, inputs: dict[str, np.ndarray]) -> Callable[[], np.ndarray]:
    """Return the call that gives any kind of contender's point forecast of these inputs."""
    if isinstance(model, LoadedModel):
        return lambda: model.run(inputs).point
    if isinstance(model, Forecaster):
        return partial(model.predict, **inputs)
    return partial(model, **inputs)


def _gpu_runner(model: Any) -> TimedOnGpu | None:
    if isinstance(model, Forecaster):
        model = loaded_model(model)
    if isinstance(model, LoadedModel) and isinstance(model.runner, TimedOnGpu):
        return model.runner
    return None


@click.command(help=__doc__)
@click.option("--device", default="cpu")
@click.option("--shape", "shapes", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--peers/--no-peers", default=True)
@click.option("--runner", "only", multiple=True, help="Time only these, such as fp32 or int8.")
@click.option("--seconds", default=2.0, help="For each row.")
@click.option("--rounds", default=20, help="Each runner takes this many turns.")
@click.option("--rivals", type=click.Path(exists=True, path_type=Path), metavar="FOLDER")
@click.option("--models", type=Path, default="build/rivals", help="Where rivals are kept.")
@results.results_option
def main(
    device: str,
    shapes: Sequence[str],
    peers: bool,
    only: Sequence[str],
    seconds: float,
    rounds: int,
    rivals: Path | None,
    models: Path,
    results_folder: Path,
) -> None:
    threads = available_threads()
    if rivals is not None:
        # The rivals need packages that nothing else here does.
        from benchmarks.rivals import race

        rows = race(rivals / "ETTh1.csv", models, seconds)
        results.show(rows)
        results.save("rivals", rows, threads, ("model",), folder=results_folder)
        return

    name = f"speed-{torch_device(device).type}"
    torch.set_num_threads(threads)
    with without_tf32(), tempfile.TemporaryDirectory() as cache:
        # torch.compile would reuse kernels that were cached on another CPU, and return garbage.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        for shape in shapes:
            rows = Race(device, peers, only, seconds, rounds).time_shape(shape)
            results.show(rows)
            results.save(name, rows, threads, ("shape", "batch", "runner"), folder=results_folder)


if __name__ == "__main__":
    main()

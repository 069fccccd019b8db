"""The speed of `export_module`'s files, beside eager PyTorch, a plain export and AOTInductor.

python -m benchmarks.modules
python -m benchmarks.modules --no-aotinductor --model dlinear   # AOTInductor compiles for minutes

Every form takes raw windows in a NumPy array and gives raw forecasts in one, on one thread. So each
holds the same scaler. The weights are random, at sizes that are usual for 7 channels, a lookback
of 96 and a horizon of 96. Neither rival can trace the changed DUET as it is, so both are given our
rewrites. `error` is the largest distance from the module in float64, in scaled units.
"""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from torch import Tensor, nn

import duet_export
from benchmarks import results
from benchmarks.default_graph import SHAPES, table
from benchmarks.timing import median_seconds
from duet_core.data.arrays import HISTORY, Floats
from duet_core.data.schema import Scaler
from duet_export.backends.onnx_session import cpu_session
from duet_export.formats.file import ModelFile
from duet_export.tracing.eager import Call, EagerModule
from duet_export.tracing.rewrites import Rewrites
from duet_export.tracing.survey import surveyed
from duet_export.workflows.latency import wall_clock
from duet_export.workflows.pipeline import read_windows
from tests.export.tracing import forecasters

LOOKBACK = 96
HORIZON = 96
CHANNELS = 7
BATCHES = (1, 64)
OURS = "export_module"
_ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)

Forecasts = Callable[[Floats], Any]


class Model(NamedTuple):
    """How to build a module, and how to call it."""

    build: Callable[[], nn.Module]
    call: Call | None = None


MODELS = {
    "dlinear": Model(partial(forecasters.DLinear, LOOKBACK, HORIZON)),
    "itransformer": Model(
        partial(forecasters.ITransformer, LOOKBACK, HORIZON, width=128, heads=8, layers=2),
        forecasters.with_four_arguments,
    ),
    "patchtst": Model(
        partial(
            forecasters.patch_tst,
            LOOKBACK,
            HORIZON,
            CHANNELS,
            d_model=16,
            ffn_dim=128,
            num_hidden_layers=3,
            num_attention_heads=4,
            patch_length=16,
            patch_stride=8,
        ),
        forecasters.with_past_values,
    ),
    "duet": Model(
        partial(
            forecasters.ChangedDuet, LOOKBACK, HORIZON, CHANNELS, width=128, experts=4, layers=2
        ),
        lambda module, history: module(history)[0],
    ),
}


class InRawUnits(nn.Module):
    """A module with its scaler, as a user would wrap it to serve it."""

    def __init__(self, module: nn.Module, call: Call | None, scaler: Scaler, rewrites: Rewrites):
        super().__init__()
        self.module = module
        self.call = call or (lambda module, history: module(history))
        self.rewrites = rewrites
        self.register_buffer("mean", torch.tensor(scaler.mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(scaler.std, dtype=torch.float32))
        self.eval()

    def forward(self, history: Tensor) -> Tensor:
        scaled = (history - self.mean) / self.std
        if torch.compiler.is_exporting() and self.rewrites.described():
            with self.rewrites.applied():
                return self.call(self.module, scaled) * self.std + self.mean
        return self.call(self.module, scaled) * self.std + self.mean


def in_pytorch(function: Callable[[Tensor], Tensor]) -> Forecasts:
    @torch.inference_mode()
    def forecasts(history: Floats) -> Any:
        return function(torch.from_numpy(history)).numpy()

    return forecasts


def in_onnx_runtime(content: bytes) -> Forecasts:
    session = cpu_session(content, threads=1)
    return lambda history: session.run(None, {HISTORY: history})[0]


def plain_export(program: torch.export.ExportedProgram) -> Forecasts:
    exported = torch.onnx.export(program, input_names=[HISTORY], verbose=False)
    return in_onnx_runtime(exported.model_proto.SerializeToString())


def aot_inductor(program: torch.export.ExportedProgram, folder: Path) -> Forecasts:
    # Freezing lets it fold and pack the weights, as ONNX Runtime does.
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(folder / "model.pt2"), inductor_configs={"freezing": True}
    )
    return in_pytorch(torch._inductor.aoti_load_package(package))


def measured(name: str, with_aot_inductor: bool, seconds: float, folder: Path) -> list[results.Row]:
    """Build every form of one model, and time them in turns."""
    torch.manual_seed(0)
    model = MODELS[name]
    module = model.build()
    frame = table(SHAPES["hourly7"])
    path = folder / "model.onnx"
    duet_export.export_module(
        module,
        path,
        data=frame,
        lookback=LOOKBACK,
        horizon=HORIZON,
        call=model.call,
        split="0.7,0.1,0.2",
    )
    file = ModelFile.read(path)
    scaler = file.metadata.scaling
    windows = read_windows(frame, None, file.metadata).drawn(max(BATCHES)).history()
    oracle = EagerModule(module, model.call, file.metadata.model, scaler)
    wrapped = InRawUnits(module, model.call, scaler, surveyed(oracle, windows[:4], scaler))

    with torch.no_grad():
        example = (torch.from_numpy(windows[:8]),)
        forms = {"eager": in_pytorch(wrapped), OURS: in_onnx_runtime(file.content)}
        trace = partial(torch.export.export, wrapped, example, dynamic_shapes=_ANY_BATCH)
        forms["torch.onnx.export"] = plain_export(trace())
        if with_aot_inductor:
            forms["AOTInductor"] = aot_inductor(trace(), folder)

    expected = oracle.forecasts(windows)
    errors = {
        form: float((np.abs(run(windows) - expected) / scaler.std).max())
        for form, run in forms.items()
    }
    rows = []
    for batch in BATCHES:
        timers = {form: wall_clock(run, windows[:batch]) for form, run in forms.items()}
        medians = median_seconds(timers, seconds)
        for form, median in medians.items():
            is_sampled = form == "eager" and wrapped.rewrites.samples
            rows.append(
                {
                    "model": name,
                    "batch": batch,
                    "form": form,
                    "us": 1e6 * median,
                    "times eager": medians["eager"] / median,
                    "times ours": medians[OURS] / median,
                    "error": None if is_sampled else errors[form],
                }
            )
    return rows


@click.command(help=__doc__)
@click.option("--model", "names", type=click.Choice([*MODELS]), multiple=True, default=[*MODELS])
@click.option("--aotinductor/--no-aotinductor", default=True, help="It needs a C++ compiler.")
@click.option("--seconds", default=0.5, help="How long each form is timed at each batch.")
@results.results_option
def main(names: tuple[str, ...], aotinductor: bool, seconds: float, results_folder: Path) -> None:
    torch.set_num_threads(1)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            rows += measured(name, aotinductor, seconds, Path(scratch))
    results.show(rows)
    results.save("modules", rows, 1, ("model", "batch", "form"), folder=results_folder)


if __name__ == "__main__":
    main()

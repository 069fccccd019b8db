"""Building every form of a checkpoint that this machine can run, and timing them."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from duet_core.devices import gpu_index
from duet_core.errors import ConfigError, DuetError
from duet_core.files import PathLike, command_line
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile
from duet_export.formats.library import this_machine
from duet_export.formats.metadata import Precision
from duet_export.native.compiler import suffix_for
from duet_export.workflows.bench.files import (
    Benchmark,
    BenchOptions,
    Contender,
    Form,
    open_baseline,
    time_forms,
)
from duet_export.workflows.export.engine import build_engine
from duet_export.workflows.export.library import build_library
from duet_export.workflows.export.onnx_file import export_onnx

log = logging.getLogger(__name__)


def bench_all(models: Sequence[PathLike], options: BenchOptions) -> Benchmark:
    """Build each form of one checkpoint through its gate, time them, and name the fastest."""
    file = ModelFile.read(models[0])
    if len(models) > 1 or file.kind != "checkpoint":
        raise ConfigError("--all builds every form of one checkpoint, so name just that")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        maker = _Maker(file, options, Path(folder), stack)
        forms = maker.announced(options.devices or ["cpu"])
        return time_forms(forms, options, (DuetError, RuntimeError))  # PyTorch raises the second


@dataclass(frozen=True)
class _Maker:
    """Builds the forms of a checkpoint in a temporary folder."""

    file: ModelFile
    options: BenchOptions
    folder: Path
    stack: ExitStack

    def announced(self, devices: Sequence[str]) -> Iterator[Form]:
        for device in devices:
            for form in self._forms(device):
                log.info("preparing %s on %s", form.name, device)
                yield form

    def _forms(self, device: str) -> list[Form]:
        on_gpu = gpu_index(device) is not None
        as_it_is = f"Forecaster.load({self.file.name!r}, device={device!r})"
        own = "CUDA graph" if on_gpu else "checkpoint"
        forms = [
            Form("eager", device, partial(self._eager, device), as_it_is),
            Form(own, device, partial(self._loaded, own, self.file, device), as_it_is),
        ]
        precisions: tuple[Precision, ...] = ("fp32", "fp16" if on_gpu else "int8")
        for precision in precisions:
            name, command = f"ONNX {precision}", self._command("onnx", precision)
            forms.append(Form(name, device, partial(self._onnx, name, precision, device), command))
        if not on_gpu:
            command = command_line(["duet-export", "native", self.file.name])
            forms.append(Form("native", device, self._library, command))
        precisions = ("fp32", "fp16", "int8") if on_gpu else ()
        for precision in precisions:
            for batch in self.options.batches:
                name = f"engine {precision} for batch {batch}"
                sizes = ("--opt-batch", str(batch), "--max-batch", str(batch), "--device", device)
                build = partial(self._engine, name, precision, batch, device)
                forms.append(
                    Form(name, device, build, self._command("tensorrt", precision, *sizes), batch)
                )
        return forms

    def _command(self, name: str, precision: Precision, *more: str) -> str:
        data = () if self.options.data is None else ("--data", str(self.options.data))
        return command_line(
            ["duet-export", name, self.file.name, "--precision", precision, *more, *data]
        )

    def _gate_arguments(self, device: str) -> dict[str, Any]:
        if (index := gpu_index(device)) is not None:
            gpu_name(index)  # a missing GPU fails before the slow part
        return {"data": self.options.data, "table": self.options.table}

    def _eager(self, device: str) -> list[Contender]:
        model = open_baseline(self.file, device, self.options.cores, self.stack)
        return [Contender("eager", len(self.file.content), model)]

    def _loaded(self, name: str, file: ModelFile, device: str) -> list[Contender]:
        model = self.stack.enter_context(open_model(file, device, self.options.cores))
        return [Contender(name, len(file.content), model)]

    def _onnx(self, name: str, precision: Precision, device: str) -> list[Contender]:
        path = self.folder / f"{precision}.onnx"
        export_onnx(self.file.name, path, precision=precision, **self._gate_arguments(device))
        return self._loaded(name, ModelFile.read(path), device)

    def _library(self) -> list[Contender]:
        path = self.folder / f"model{suffix_for(this_machine())}"
        build_library(self.file.name, path, **self._gate_arguments("cpu"))
        return self._loaded("native", ModelFile.read(path), "cpu")

    def _engine(self, name: str, precision: Precision, batch: int, device: str) -> list[Contender]:
        path = self.folder / f"{precision}-{batch}.engine"
        arguments: dict[str, Any] = self._gate_arguments(device) | {
            "opt_batch": batch,
            "max_batch": batch,
        }
        build_engine(self.file.name, path, precision=precision, device=device, **arguments)
        return self._loaded(name, ModelFile.read(path), device)

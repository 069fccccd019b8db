"""The forms of a model that `bench` times: files as they are, or all that a checkpoint gives."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duet_export
from duet_core.config import flags
from duet_core.devices import gpu_index
from duet_core.files import command_line
from duet_core.logs import export_log
from duet_core.messages import option
from duet_core.table_options import TableOptions, Values
from duet_export.backends.gpu.cuda import gpu_name
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import suffix_for, this_machine
from duet_export.formats.metadata import Precision

_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class Form:
    """One way to run a model."""

    name: str
    device: str
    file: Callable[[], ModelFile]  # Calling this may build the file, and may fail on this machine.
    command: str = ""  # A user gets this form with this command.
    batch: int | None = None  # An engine is timed only at the batch that it was tuned for.
    is_baseline: bool = False  # The baseline is a checkpoint's reference model, run eagerly.


def forms_of_file(file: ModelFile, devices: Sequence[str]) -> Iterator[Form]:
    """Yield a file as it is, on each device that suits it. A checkpoint brings the baseline."""
    if file.kind == "library":
        usable = []
    elif file.kind == "engine":
        usable = [device for device in devices if device != "cpu"]
    else:
        usable = list(devices)
    for device in usable or [file.default_device]:
        if file.kind == "checkpoint":
            yield Form(file.name, device, lambda: file, is_baseline=True)
        yield Form(file.name, device, lambda: file)


@dataclass(frozen=True)
class Exports:
    """The forms of one checkpoint on one device. Each is built into `folder` when it is opened."""

    checkpoint: ModelFile
    device: str
    folder: Path
    data: Any = None
    table: TableOptions | None = None

    def forms(self, batches: Sequence[int]) -> Iterator[Form]:
        """Yield the baseline, and then every form that is meant for this kind of device."""
        yield self._in_pytorch("eager", is_baseline=True)
        if gpu_index(self.device) is None:
            yield self._in_pytorch("checkpoint")
            yield self._onnx("fp32")
            yield self._onnx("int8")
            for precision in _PRECISIONS:
                yield self._library(precision)
        else:
            yield self._in_pytorch("CUDA graph")
            yield self._onnx("fp32")
            yield self._onnx("fp16")
            for precision in _PRECISIONS:
                for batch in batches:
                    yield self._engine(precision, batch)

    def _in_pytorch(self, name: str, is_baseline: bool = False) -> Form:
        command = f"Forecaster.load({self.checkpoint.name!r}, device={self.device!r})"
        return Form(name, self.device, lambda: self.checkpoint, command, is_baseline=is_baseline)

    def _onnx(self, precision: Precision) -> Form:
        def write(path: Path) -> None:
            duet_export.export_onnx(
                self.checkpoint, path, precision=precision, data=self.data, table=self.table
            )

        command = self._command("onnx", precision)
        return self._built(f"ONNX {precision}", ".onnx", write, command)

    def _library(self, precision: Precision) -> Form:
        def write(path: Path) -> None:
            duet_export.build_library(
                self.checkpoint, path, precision=precision, data=self.data, table=self.table
            )

        command = self._command("native", precision)
        return self._built(f"native {precision}", suffix_for(this_machine()), write, command)

    def _engine(self, precision: Precision, batch: int) -> Form:
        def write(path: Path) -> None:
            duet_export.build_engine(
                self.checkpoint,
                path,
                precision=precision,
                opt_batch=batch,
                max_batch=batch,
                device=self.device,
                data=self.data,
                table=self.table,
            )

        words = ["--opt-batch", str(batch), "--max-batch", str(batch), "--device", self.device]
        command = self._command("tensorrt", precision, words)
        name = f"engine {precision} for batch {batch}"
        return self._built(name, ".engine", write, command, batch)

    def _built(
        self,
        name: str,
        suffix: str,
        write: Callable[[Path], None],
        command: str,
        batch: int | None = None,
    ) -> Form:
        def build() -> ModelFile:
            export_log.info("preparing %s on %s", name, self.device)
            index = gpu_index(self.device)
            if index is not None:
                # A missing GPU should fail now, and not after the slow export.
                gpu_name(index)
            path = self.folder / f"{name}{suffix}"
            write(path)
            return ModelFile.read(path, trust=True)

        return Form(name, self.device, build, command, batch)

    def _command(self, command: str, precision: Precision, further: Sequence[str] = ()) -> str:
        words = ["duet-export", command, self.checkpoint.name, "--precision", precision, *further]
        if self.checkpoint.import_flags:
            # The authors' checkpoint needs these again, and they include any table.
            words += self.checkpoint.import_flags
        elif self.data is not None:
            words += ["--data", str(self.data)]
        return command_line([*words, *_table_flags(self.table or TableOptions())])


def _table_flags(table: TableOptions) -> list[str]:
    """Spell the flags with which a command reads its table as this one did."""
    words = []
    for name, (kind, _) in flags(TableOptions).items():
        given = getattr(table, name)
        is_repeated = kind == Values and isinstance(given, list | tuple)
        for value in given if is_repeated else [given]:
            if value is not None:
                words += shlex.split(option(name, value))
    return words

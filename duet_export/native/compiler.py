"""Compiling a model's C source to a library, for this machine or for another.

A kernel is the model's forward pass, compiled for one set of instructions such as AVX2. A library
may hold several, and c/dispatch.h then picks the best one that the processor has.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from duet_core.errors import BackendError, ConfigError
from duet_core.files import reporting_output
from duet_core.messages import option
from duet_export.formats.framing import suffix_for, this_machine
from duet_export.native.blob import BLOB_FILE
from duet_export.native.source import CSource

# This is Zig's name for each target. With glibc 2.17, a library loads on old systems too.
TARGETS = {
    "wasm": "wasm32-wasi",
    "aarch64-linux": "aarch64-linux-gnu.2.17",
    "x86_64-linux": "x86_64-linux-gnu.2.17",
}

# None of these changes a value, apart from the fused multiply-add, which rounds less.
FLAGS = ("-std=c11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (
    "-mfma",
    "-mavx512f",
    "-mavx512dq",
    "-mavx512bw",
    "-mavx512vl",
    "-mprefer-vector-width=512",
)

# These are the functions of duet.h. WebAssembly exports only what is named.
_FUNCTIONS = (
    "forecast",
    "self_test",
    "known_column",
    "category",
    "calendar",
    "metadata",
    "scratch_bytes",
)

# This finds GCC in a command, under names such as cc, gcc-13 and x86_64-w64-mingw32-gcc-posix.exe.
_GCC = re.compile(r"(^|[-/\\])g?cc(-[\w.]+)?(\.exe)?$")

_SYSTEM_COMPILERS = ("cc", "gcc", "clang")
_NATIVE_EXTRA = "the 'native' extra: pip install \".[native]\" in a clone of duet-export"

# A compiler's message may quote a very long line of the source, and its start is enough.
_LONGEST_CAUSE = 300


def find_compiler(target: str) -> list[str]:
    """Return the compiler's command.

    Only Zig builds for another machine. For this one, `CC` comes first, then the system's
    compiler, and then Zig.
    """
    has_zig = find_spec("ziglang") is not None
    if target != this_machine():
        if target not in TARGETS:
            raise ConfigError(
                f"{option('target', flag='for')} must be one of {', '.join(TARGETS)}, "
                f"got {target!r}"
            )
        if not has_zig:
            raise BackendError(f"building for {target} needs ziglang. Install {_NATIVE_EXTRA}")
        return _zig_for(target)

    is_windows = target.endswith("windows")
    if chosen := _words_of_cc(is_windows):
        return chosen
    # The compilers that Windows machines happen to have vary in quality, so Zig goes first there.
    if is_windows and has_zig:
        return _zig_for(target)
    for name in _SYSTEM_COMPILERS:
        if shutil.which(name):
            return [name]
    if has_zig:
        return _zig_for(target)
    raise BackendError(
        f"there is no C compiler here. Name one in CC, or install {_NATIVE_EXTRA}. "
        f"{option('source')} writes the C files without one"
    )


def _words_of_cc(is_windows: bool) -> list[str]:
    command = os.environ.get("CC", "")
    try:
        # POSIX's rules would take the backslashes out of a Windows path.
        words = shlex.split(command, posix=not is_windows)
    except ValueError as error:
        raise ConfigError(f"cannot read the command in CC, {command!r}: {error}") from error
    # Without POSIX's rules, a quoted word keeps its quotes.
    return [word.strip('"') for word in words]


def _zig_for(target: str) -> list[str]:
    # Without -target or -mcpu, Zig would use all of this processor's instructions.
    processor = ["-target", TARGETS[target]] if target in TARGETS else ["-mcpu=baseline"]
    strip_symbols = "-s"
    return [sys.executable, "-m", "ziglang", "cc", *processor, strip_symbols]


def compile_library(
    source: CSource,
    target: str,
    compiler: Sequence[str],
    name: str = "model",
    portable: bool = True,
) -> bytes:
    """Return the bytes of a library whose file will have the stem `name`.

    Windows and macOS record that name inside the library, and linked programs look for it.
    A library that will only ever run in this process need not be `portable`. On x86 it then has
    one kernel and not three, for this very processor.
    """
    command = [*compiler, *FLAGS, *_code_flags(target, compiler)]
    kernels = _kernel_flags(target, source.precision == "int8", "ziglang" in compiler)
    if not portable and target.startswith("x86_64"):
        command.append("-march=native")
        kernels = {}
    code_file = f"{source.prefix}.c"
    with (
        reporting_output("to the temporary folder (see TMPDIR)"),
        tempfile.TemporaryDirectory(prefix="duet-export-") as folder,
    ):
        Path(folder, f"{source.prefix}.h").write_text(source.header)
        Path(folder, code_file).write_text(source.code)
        Path(folder, BLOB_FILE).write_bytes(source.blob)

        inputs = [code_file]
        if kernels:
            inputs = _compile_in_parts(command, source.prefix, kernels, folder)
        output = Path(folder, name + suffix_for(target))
        linking = _link_flags(target, source.prefix, name)
        _run_together([[*command, *linking, *inputs, "-lm", "-o", str(output)]], folder)
        if not output.exists():
            raise BackendError(f"the C compiler {compiler[0]} wrote nothing. Name another in CC")
        return output.read_bytes()


def _compile_in_parts(
    command: Sequence[str], prefix: str, kernels: Mapping[str, Sequence[str]], folder: str
) -> list[str]:
    """Compile the source once for each kernel and once for the rest, and return the objects."""
    flags_of_object = {"rest.o": ["-DCHOOSE_KERNEL"]}
    for kernel, flags in kernels.items():
        flags_of_object[f"{kernel}.o"] = ["-DKERNEL_ONLY", f"-DKERNEL={prefix}_{kernel}", *flags]
    compilations = [
        [*command, *flags, "-c", f"{prefix}.c", "-o", object_file]
        for object_file, flags in flags_of_object.items()
    ]
    _run_together(compilations, folder)
    return list(flags_of_object)


def _code_flags(target: str, compiler: Sequence[str]) -> list[str]:
    """Return the flags that the target's machine code needs."""
    if target == "wasm":
        return ["-msimd128"]
    if not target.endswith("windows"):
        return ["-fPIC"]
    is_gcc = "ziglang" not in compiler and any(_GCC.search(word) for word in compiler)
    # MinGW's GCC aligns the stack to less than its spills of AVX registers need.
    return ["-Wa,-muse-unaligned-vector-move"] if is_gcc else []


def _link_flags(target: str, prefix: str, name: str) -> list[str]:
    if target == "wasm":
        exports = [f"-Wl,--export={prefix}_{function}" for function in _FUNCTIONS]
        # A reactor is a module with no `main`.
        return ["-mexec-model=reactor", *exports]
    if target.endswith("macos"):
        return ["-shared", f"-Wl,-install_name,@rpath/{name}.dylib"]
    return ["-shared"]


def _kernel_flags(target: str, is_int8: bool, is_zig: bool) -> dict[str, Sequence[str]]:
    """Return each kernel's flags by its name, or nothing if one plain build serves the target."""
    if target.startswith("x86_64"):
        avx512 = (*_AVX512, "-mavx512vnni") if is_int8 else _AVX512
        return {"avx512": avx512, "avx2": _AVX2, "baseline": ()}
    if target == "aarch64-linux" and is_int8:
        dot_product = "-mcpu=baseline+dotprod" if is_zig else "-march=armv8.2-a+dotprod"
        return {"dot": [dot_product], "baseline": ()}
    return {}


def _run_together(commands: Sequence[list[str]], folder: str) -> None:
    """Run the commands at once. If one fails, or this thread is interrupted, all are killed.

    The command line turns SIGTERM into such an interruption, as Python does with Ctrl-C.
    """
    with ExitStack() as stack:
        processes = []
        for command in commands:
            process = stack.enter_context(_start(command, folder))
            stack.callback(_kill_if_running, process)
            processes.append(process)
        for command, process in zip(commands, processes, strict=True):
            _, errors = process.communicate()
            if process.returncode:
                raise _failure(command[0], process.returncode, errors)


def _start(command: list[str], folder: str) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(
            command,
            cwd=folder,
            # A compiler that is killed leaves its temporary files, so they go into our folder.
            env={**os.environ, "TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            # The compiler's own children join this session, and so can be killed with it.
            start_new_session=True,
        )
    except OSError as error:
        raise BackendError(
            f"cannot run the C compiler {command[0]}: {error.strerror}. Name another in CC"
        ) from error


def _kill_if_running(process: "subprocess.Popen[str]") -> None:
    if process.returncode is not None:
        return
    if sys.platform == "win32":
        process.kill()
        return
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _failure(compiler: str, status: int, errors: str) -> BackendError:
    lines = errors.strip().splitlines() or ["it gave no reason"]
    cause = next((line for line in lines if "error" in line), lines[0])
    return BackendError(
        f"the C compiler {compiler} failed with status {status}: {cause[:_LONGEST_CAUSE]}. It "
        "must be GCC or Clang; name another in CC"
    )

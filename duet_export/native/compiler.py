"""Compiling a model's C source to a library, for this machine or for another."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from duet_core.devices import available_threads
from duet_core.errors import BackendError, ConfigError
from duet_core.files import reporting_output
from duet_export.formats.framing import suffix_for, this_machine
from duet_export.native.source import CSource

# Zig's name for each. An old glibc, so that the library loads on older systems too.
TARGETS = {
    "wasm": "wasm32-wasi",
    "aarch64-linux": "aarch64-linux-gnu.2.17",
    "x86_64-linux": "x86_64-linux-gnu.2.17",
}
# None of these changes a value, apart from the fused multiply-add, which rounds less.
FLAGS = ("-std=c11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
_AVX512 = ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
_FUNCTIONS = ("forecast", "self_test", "known_column", "category", "calendar", "metadata")
_INSTALL = "the 'native' extra: pip install \".[native]\" in a clone of duet-export"


def find_compiler(target: str) -> list[str]:
    """Return the command of `CC` or the system's compiler, or else of Zig's."""
    is_native = target == this_machine()
    if not is_native and target not in TARGETS:
        raise ConfigError(f"--for must be one of {', '.join(TARGETS)}, got {target!r}")
    is_windows, has_zig = target.endswith("windows"), bool(find_spec("ziglang"))
    if is_native and (chosen := shlex.split(os.environ.get("CC", ""), posix=not is_windows)):
        return [word.strip('"') for word in chosen]
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    if is_native and found and not (is_windows and has_zig):  # whose own compilers have quirks
        return [found]
    if has_zig:  # without a target, it would use all of this processor's instructions
        named = ["-target", TARGETS[target]] if target in TARGETS else ["-mcpu=baseline"]
        return [sys.executable, "-m", "ziglang", "cc", *named, "-s"]
    if not is_native:
        raise BackendError(f"building for {target} needs ziglang. Install {_INSTALL}")
    raise BackendError(
        f"there is no C compiler here. Name one in CC, or install {_INSTALL}. --source writes the "
        "C files without one"
    )


def compile_library(
    source: CSource, target: str, compiler: Sequence[str], name: str = "model"
) -> bytes:
    """Return the library's bytes."""
    prefix = source.prefix
    with (
        reporting_output("to the temporary folder (see TMPDIR)"),
        tempfile.TemporaryDirectory(prefix="duet-export-") as folder,
    ):
        Path(folder, f"{prefix}.h").write_text(source.header)
        Path(folder, f"{prefix}.c").write_text(source.code)
        Path(folder, "blob.bin").write_bytes(source.blob)

        def run(arguments: Sequence[str]) -> None:
            _run([*compiler, *FLAGS, *arguments], folder)

        output, placing = f"model{suffix_for(target)}", ["-fPIC"]
        if target.endswith("windows"):
            # MinGW's GCC aligns the stack to less than its AVX spills need.
            is_gcc = Path(compiler[0]).stem.endswith("cc")
            placing = ["-Wa,-muse-unaligned-vector-move"] * is_gcc
        inputs, linking = [f"{prefix}.c"], ["-shared", *placing]
        if target.endswith("macos"):  # a program finds a dylib by the name recorded in it
            linking.append(f"-Wl,-install_name,@rpath/{name}.dylib")
        if target == "wasm":
            exports = (f"-Wl,--export={prefix}_{name}" for name in (*_FUNCTIONS, "scratch_bytes"))
            linking = ["-msimd128", "-mexec-model=reactor", *exports]
        elif kernels := _kernels(target, source.packed == 4, "ziglang" in compiler):
            parts = {
                f"{kernel}.o": ["-DKERNEL_ONLY", f"-DKERNEL={prefix}_{kernel}", *flags]
                for kernel, flags in kernels.items()
            } | {"rest.o": ["-DCHOOSE_KERNEL"]}
            steps = [[*flags, *placing, "-c", *inputs, "-o", part] for part, flags in parts.items()]
            with ThreadPoolExecutor(available_threads()) as pool:
                list(pool.map(run, steps))
            inputs = list(parts)
        run([*linking, *inputs, "-lm", "-o", output])
        if not Path(folder, output).exists():
            raise BackendError(f"the C compiler {compiler[0]} wrote nothing. Name another in CC")
        return Path(folder, output).read_bytes()


def _kernels(target: str, is_int8: bool, is_zig: bool) -> dict[str, Sequence[str]]:
    """Return the flags of each set of instructions that a library chooses among as it runs."""
    if target.startswith("x86_64"):
        avx512 = "-mfma", *_AVX512, *["-mavx512vnni"] * is_int8
        return {"avx512": avx512, "avx2": ("-mavx2", "-mfma"), "baseline": ()}
    dot = "-mcpu=baseline+dotprod" if is_zig else "-march=armv8.2-a+dotprod"
    return {"dot": [dot], "baseline": ()} if is_int8 and target == "aarch64-linux" else {}


def _run(command: list[str], folder: str) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BackendError(
            f"cannot run the C compiler {command[0]}: {error.strerror}. Name another in CC"
        ) from error
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = next((line for line in lines if "error" in line), lines[0] if lines else "")
        raise BackendError(
            f"the C compiler {command[0]} failed with status {done.returncode}: "
            f"{cause[:300] or 'it gave no reason'}. It must be GCC or Clang; name another in CC"
        )

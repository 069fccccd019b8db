"""Stub CUDA libraries, against which the real CUDA provider places nodes and captures graphs."""

import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("stubs.c")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def provider_in(packages):
    return packages / "onnxruntime/capi/libonnxruntime_providers_cuda.so"


def cuda_libraries_needed(packages):
    return re.findall(r"NEEDED.*\[(libcu.+)\]", output_of("readelf", "-d", provider_in(packages)))


def build(packages, more_headers, folder):
    """A stub of each library that the provider in `packages` loads. Returns their paths."""
    wanted = output_of("nm", "-D", "--undefined-only", provider_in(packages))
    (headers,) = packages.glob("nvidia/cu*/include/cuda_runtime_api.h")
    (cudnn,) = packages.glob("nvidia/cudnn/lib/libcudnn.so.*")
    libraries = [*cuda_libraries_needed(packages), cudnn.name]
    for library in libraries:
        names = re.findall(rf"U (\w+)@{re.escape(library)}$", wanted, re.MULTILINE)
        flags = ["-Wl,--default-symver"]
        if library.startswith("libcudart"):
            flags.append("-DRUNTIME")
        elif library == "libcuda.so.1":
            # The driver's names have no versions.
            names = re.findall(r"U (cu[A-Z]\w+)$", wanted, re.MULTILINE)
            flags = ["-DDRIVER"]
        elif library == cudnn.name:
            # The provider opens cuDNN as it runs, so it may ask for any of its names.
            names = re.findall(r"T (cudnn\w+)", output_of("nm", "-D", cudnn))
            flags += ["-DCUDNN", f"-I{cudnn.parent.parent / 'include'}"]
        rest = folder / "rest.c"
        rest.write_text(
            "".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names)
        )
        flags += [
            "-shared",
            "-fPIC",
            f"-I{headers.parent}",
            f"-I{more_headers}",
            f"-Wl,-soname,{library}",
        ]
        output_of("gcc", *flags, SOURCE, rest, "-o", folder / library)
    return [folder / library for library in libraries]

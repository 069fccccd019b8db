"""A real tritonserver on loopback, from the nvidia-pytriton wheel."""

import os
import shutil
import socket
import subprocess
import sysconfig
import time
from contextlib import contextmanager
from types import SimpleNamespace

import tritonclient.http


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(environment, repository, scratch):
    """Start the server with no model loaded. `environment` is its virtual environment."""
    (packages,) = environment.glob("lib/python3.*/site-packages")
    home = packages / "pytriton" / "tritonserver"
    backend = shutil.copytree(home / "backends" / "python", scratch / "backends" / "python")
    stub = home / "python_backend_stubs" / packages.parent.name.removeprefix("python")
    shutil.copy(stub / "triton_python_backend_stub", backend)
    libraries = [packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    variables = os.environ | {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    http, grpc, log = free_port(), free_port(), scratch / "server.log"
    command = [home / "bin" / "tritonserver", f"--model-repository={repository}"]
    command += [f"--backend-directory={backend.parent}", "--model-control-mode=explicit"]
    command += ["--exit-timeout-secs=3"]
    command += ["--http-address=127.0.0.1", f"--http-port={http}", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc}", "--http-thread-count=32"]
    with log.open("w") as output:
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, cwd=scratch)
    try:
        deadline = time.monotonic() + 60
        while not _listening(http):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        client = tritonclient.http.InferenceServerClient(f"127.0.0.1:{http}")
        yield SimpleNamespace(
            http=f"127.0.0.1:{http}", grpc=f"127.0.0.1:{grpc}", log=log, client=client
        )
    finally:
        server.terminate()
        try:
            server.wait(40)
        except subprocess.TimeoutExpired:
            server.kill()


def infer(protocol, client, name, history, version=""):
    tensor = protocol.InferInput("history", history.shape, "FP32")
    tensor.set_data_from_numpy(history)
    return client.infer(name, [tensor], model_version=version).as_numpy("forecast")

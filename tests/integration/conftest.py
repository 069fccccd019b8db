import os
import subprocess

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def environment():
    """A folder that .ci/environments made. In CI its absence is a failure, never a skip."""

    def find(name):
        path = ROOT / ".envs" / name
        if not path.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/environments first")
        return path

    return find


@pytest.fixture
def installed(environment, tmp_path):
    """Run an environment's own duet-export, outside the checkout."""

    def run(name, *arguments, succeeds=True):
        command = [environment(name) / "bin/duet-export", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
        assert (done.returncode == 0) == succeeds, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout if succeeds else done.stderr

    return run

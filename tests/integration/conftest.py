import os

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

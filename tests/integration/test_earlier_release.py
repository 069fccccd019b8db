"""Release 0.2 runs rightly what it opens of today's files, and refuses the rest by name."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.integration


@pytest.fixture
def earlier(tmp_path):
    archive = ["git", "archive", "38f8d67", "duet_core", "duet_export"]
    made = subprocess.run(archive, cwd=ROOT, capture_output=True)
    if made.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "x"], input=made.stdout, cwd=tmp_path, check=True)

    def run(*arguments):
        command = [sys.executable, "-m", "duet_export.cli", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert "Traceback" not in done.stderr
        return done

    return run


def test_it_forecasts_from_a_file_with_new_arithmetic_and_builds_no_engine(earlier, park, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert park.checkpoint.config.has_new_arithmetic
    park.future.to_csv(tmp_path / "ahead.csv", index=False)
    earlier("predict", park.onnx, park.csv, "--future", "ahead.csv", "--level", 80, "-o", "f.csv")
    expected = park.forecaster.predict_df(park.csv, future=park.future, level=80)
    actual = pd.read_csv(tmp_path / "f.csv")
    np.testing.assert_allclose(actual.iloc[:, 1:], expected.iloc[:, 1:], 1e-6)
    assert "RMS from the ONNX file" in earlier("tensorrt", park.onnx, "-o", "m.engine").stderr
    assert not (tmp_path / "m.engine").exists()


def test_it_refuses_format_3(earlier, park, shops):
    for path in (park.pt, shops.onnx):
        assert "Upgrade duet-export" in earlier("verify", path).stderr

"""Tuning with the real Chronos-2, in an environment that has the `chronos` extra."""

import json
import os
import subprocess

import pytest

from duet_core import Checkpoint
from duet_core.tables.sample import known_sample

pytestmark = pytest.mark.integration


@pytest.fixture
def tune(environment, tmp_path):
    # Too few rows for an ensemble, so the run ends long before its time, on any machine.
    known_sample(130)[0].to_csv(tmp_path / "t.csv", index=False)

    def run(teacher, **variables):
        command = [environment("wheel") / "bin/duet-export", "tune", "t.csv", "--teacher", teacher]
        command += ["--known=temperature,weather,holiday", "--quantiles=0.1,0.9", "--horizon=6"]
        command += ["--lookback=24", "--epochs=3", "--minutes=60", "--json"]
        environ = os.environ | variables
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environ)
        assert "Traceback" not in done.stderr
        return done

    return run


def test_the_real_model_teaches_and_is_recorded(tune, tmp_path):
    done = tune("amazon/chronos-2")
    if "cannot download" in done.stderr:
        pytest.skip("amazon/chronos-2 cannot be downloaded here")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)["teacher"]
    teacher, _, untaught = report["models"]
    assert teacher["pinball"] < untaught["pinball"]
    assert teacher["lookback"] > 24
    assert report["weight"] > 0
    recorded = Checkpoint.load(tmp_path / "ckpt.pt").origin.teachers[0]
    assert (recorded.name, len(recorded.revision)) == ("amazon/chronos-2", 40)


def test_no_network_and_a_pickle_are_refused_before_training(tune, tmp_path):
    offline = tune("amazon/chronos-2", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert "cannot download" in offline.stderr
    (tmp_path / "model").mkdir()
    for name in ("config.json", "pytorch_model.bin"):
        (tmp_path / "model" / name).write_text("{}")
    assert "only safetensors" in tune("model").stderr
    assert not (tmp_path / "ckpt.pt").exists()

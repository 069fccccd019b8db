"""Tuning with the real Chronos-2, in an environment that has the `chronos` extra."""

import json
import os
import subprocess

import pytest

from duet_core import Checkpoint
from duet_export.workflows.sample import known_sample

pytestmark = pytest.mark.integration


@pytest.fixture
def tune(environment, tmp_path):
    # The table is short, so the run ends long before its time, on any machine.
    # It is still long enough for its validation part to show that a teacher clearly helps.
    known_sample(400)[0].to_csv(tmp_path / "t.csv", index=False)

    def run(teacher, **variables):
        command = [environment("wheel") / "bin/duet-export", "tune", "t.csv", "--teacher", teacher]
        command += ["--known=temperature,weather,holiday", "--quantiles=0.1,0.9", "--horizon=6"]
        command += [
            "--head=linear",
            "--lookback=24",
            "--epochs=3",
            "--minutes=60",
            "--no-refit",
            "--json",
        ]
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


def test_labels_depend_on_no_batch_no_unseen_event_and_no_outage(environment):
    code = """if True:
        import dataclasses, numpy as np, torch
        from duet_core.data.known import Feature
        from duet_core.tuning.chronos import load_chronos

        model = load_chronos("amazon/chronos-2", torch.device("cpu"))
        history = 1000 + 10 * np.random.default_rng(0).normal(size=(2, 48, 2))
        observed = np.ones(history.shape, bool)
        observed[0, :, 1] = False
        assert model.forecast(history, 6, observed=observed).point.min() > 900

        model = dataclasses.replace(model, features=[Feature("event", "category", ("a", "b"))])
        known = np.zeros((2, 54, 1), np.float32)
        known[0, 50:] = known[1, 10:20] = 1

        def high(count, known):
            made = model.forecast(history[:count], 6, known=known[:count], quantiles=[0.9])
            return made.quantiles[0.9][0]

        np.testing.assert_allclose(high(1, known), high(2, known), atol=0.05)
        np.testing.assert_allclose(high(1, known), high(1, 0 * known), atol=0.05)
    """
    done = subprocess.run(
        [environment("wheel") / "bin/python", "-c", code], capture_output=True, text=True, cwd="/"
    )
    if "cannot download" in done.stderr:
        pytest.skip("amazon/chronos-2 cannot be downloaded here")
    assert done.returncode == 0, done.stderr

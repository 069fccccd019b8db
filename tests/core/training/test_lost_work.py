"""An interruption, or a second run, loses nothing."""

from pathlib import Path

import pytest
import torch

from duet_core import Checkpoint, train, tune
from duet_core.errors import ConfigError, OutputError
from duet_core.files import claiming
from duet_core.training.trainer import Trainer
from duet_export import compress, export_onnx
from tests.core.training.scripted import script_validation
from tests.support import TINY, make_frame

FRAME = make_frame(300)


def interrupted(monkeypatch, at_epoch, *arguments, **settings):
    """Stop a run in its so-manieth epoch, counting on through those of its refit."""
    real, count = Trainer.epoch, iter(range(1, 99))

    def epoch(*given):
        if next(count) == at_epoch:
            raise KeyboardInterrupt
        return real(*given)

    with monkeypatch.context() as patched:
        patched.setattr(Trainer, "epoch", epoch)
        with pytest.raises(KeyboardInterrupt):
            train(FRAME, *arguments, **settings)


@pytest.mark.parametrize("at_epoch", [2, 3, 4])
@pytest.mark.parametrize("fine_tunes", [False, True])
def test_a_refit_gives_one_model_wherever_the_run_was_stopped(
    at_epoch, fine_tunes, trained, tmp_path, monkeypatch
):
    settings = {"epochs": 2, "refit": True} | TINY | {"init": trained.pt if fine_tunes else None}
    settings["split"] = "0.7,0.1,0.2"  # on which the second epoch is kept, so there are four
    unbroken = train(FRAME, **settings)
    interrupted(monkeypatch, at_epoch, tmp_path / "m.pt", **settings)
    resumed = train(FRAME, tmp_path / "m.pt", resume=True, refit=True)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert (resumed.schema, resumed.intervals) == (unbroken.schema, unbroken.intervals)


def test_the_refit_of_a_run_that_stopped_early_resumes_and_then_is_finished(tmp_path, monkeypatch):
    path = tmp_path / "m.pt"
    script_validation(monkeypatch, [1.0, 2.0])
    interrupted(monkeypatch, 3, path, patience=1, refit=True, **TINY)
    with pytest.raises(ConfigError, match="resume=True refit=True runs a refit"):
        train(FRAME, path, resume=True)
    assert train(FRAME, path, resume=True, refit=True).schema.refit
    (tmp_path / "m.before-refit.pt").unlink()  # from which tune would go on
    for run in (train, tune):
        with pytest.raises(ConfigError, match="is finished, refit and all"):
            run(FRAME, path, resume=True, refit=True, horizon=6)


def test_a_second_run_with_the_same_output_is_refused(trained, tmp_path):
    path = tmp_path / "m.pt"
    runs = [
        lambda: train(FRAME, path, **TINY),
        lambda: tune(FRAME, path, horizon=6),
        lambda: compress(trained.pt, path, data=FRAME),
        lambda: export_onnx(trained.pt, path),
    ]
    with claiming(path, kind="checkpoint", force=False):
        for run in runs:
            with pytest.raises(OutputError, match="another run is writing"):
                run()
    assert list(tmp_path.iterdir()) == []


def test_a_finished_model_survives_interrupted_runs_over_it(trained, tmp_path, monkeypatch, caplog):
    path, good = tmp_path / "prod.pt", Path(trained.pt).read_bytes()
    path.write_bytes(good)
    interrupted(monkeypatch, 1, path, **TINY)
    assert [one.name for one in tmp_path.iterdir()] == ["prod.pt"]  # nothing was written over
    interrupted(monkeypatch, 2, path, **TINY)
    assert f"stays as {tmp_path / 'prod.previous.pt'}" in caplog.text
    assert len(Checkpoint.load(path).epochs) == 1
    train(FRAME, path, epochs=1, **TINY)
    assert sorted(one.name for one in tmp_path.iterdir()) == ["prod.previous.pt", "prod.pt"]
    assert (tmp_path / "prod.previous.pt").read_bytes() == good

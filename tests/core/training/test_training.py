import contextlib
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from duet_core import Checkpoint, TableOptions, train
from duet_core.config import as_settings, read_settings, resolve
from duet_core.data.windows import Windows
from duet_core.errors import BackendError, ConfigError, DataError, ModelFileError, OutputError
from duet_core.training.batches import Batches
from duet_core.training.kept_windows import keep_for_parity
from duet_core.training.trainer import Trainer, scheduled_rate
from duet_export import evaluate
from tests.core.training.scripted import script_validation
from tests.support import TINY, make_frame, random_checkpoint

FRAME = make_frame(300)


def same_weights(first, second):
    return all(torch.equal(value, second.weights[key]) for key, value in first.weights.items())


def test_learns_more_than_the_naive_baselines(trained):
    report = evaluate(trained.forecaster, trained.csv)
    assert report["mse"] < report["baselines"]["seasonal_naive"]["mse"]


def test_a_seed_fixes_the_weights_and_spares_the_callers_generator():
    state = torch.get_rng_state()
    first, again, other = (train(FRAME, epochs=2, seed=seed, **TINY) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    train(FRAME, tmp_path / "m.pt", epochs=2, **TINY)
    resumed = train(FRAME, tmp_path / "m.pt", resume=True, epochs=4)
    unbroken = train(FRAME, epochs=4, **TINY)
    assert resumed.epochs == unbroken.epochs
    assert same_weights(resumed, unbroken)
    with pytest.raises(DataError, match="these differ"):
        train(make_frame(300, seed=1), tmp_path / "m.pt", resume=True, epochs=5)
    with pytest.raises(ConfigError, match="cannot become"):
        train(FRAME, tmp_path / "m.pt", resume=True, learning_rate=0.5)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_best_epoch_and_resumes(trained, tmp_path, how):
    output = tmp_path / "m.pt"
    command = [sys.executable, "-m", "duet_export.cli", "train", trained.csv, "-o", output]
    command += ["--lookback", "24", "--horizon", "6", "--epochs", "500", "--patience", "500"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2"))
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    done = len(Checkpoint.load(output).epochs)
    assert done >= 2
    assert len(train(trained.csv, output, resume=True, epochs=done + 1).epochs) == done + 1


def test_stops_early_and_keeps_the_best_epoch(monkeypatch):
    def run(losses, **settings):
        script_validation(monkeypatch, losses)
        return train(FRAME, patience=2, **TINY | {"epochs": 100} | settings)

    stopped = run([3.0, 1.0, 2.0, 2.0, 0.1])
    assert len(stopped.epochs) == 4
    assert stopped.resume is None
    assert same_weights(stopped, run([3.0, 1.0], epochs=2))


def test_fine_tuning_starts_from_the_weights_and_keeps_the_scaler(trained):
    newer = make_frame(300, seed=3)[["date", "c", "b", "a"]]
    tuned = train(newer, init=trained.pt, epochs=1)
    assert tuned.schema.channels == ("a", "b", "c")
    np.testing.assert_array_equal(tuned.scaler.mean, trained.checkpoint.scaler.mean)
    scratch = train(newer, epochs=1, **TINY)
    assert tuned.epochs[0].validation_loss < 0.5 * scratch.epochs[0].validation_loss
    with pytest.raises(ConfigError, match="lookback"):
        train(newer, init=trained.pt, lookback=12)


def test_a_loss_that_is_not_finite_names_its_likely_cause():
    with pytest.raises(DataError, match="not finite.*learning rate"):
        train(FRAME, **TINY | {"learning_rate": 1e6, "loss": "mse", "warmup_epochs": 0})
    corrupt = FRAME.copy()
    corrupt.loc[220, "a"] = 9e19
    with pytest.raises(DataError, match="not finite.*sentinel"):
        train(corrupt, **TINY, loss="mse")


def test_too_few_rows_for_the_linear_head_says_how_many_would_do():
    with pytest.raises(DataError, match="need about 62 rows"):
        train(FRAME[:40], **TINY)
    assert len(train(FRAME[:62], epochs=1, **TINY).validation) > 0


def test_an_unwritable_output_is_noticed_before_the_table_is_read(tmp_path):
    with pytest.raises(OutputError, match="cannot write"):
        train("absent.csv", tmp_path / "nowhere" / "m.pt", **TINY)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_an_error():
    with pytest.raises(BackendError, match="cannot use cuda"):
        train(FRAME, device="cuda", **TINY)


def test_training_drops_windows_that_touch_a_gap_only_on_request(caplog):
    gappy = FRAME.drop(index=100)
    with pytest.raises(DataError, match="'a' has no row at 2024-01-05 04:00"):
        train(gappy, **TINY)
    train(gappy, table=TableOptions(skip_invalid=True), epochs=1, **TINY)
    assert "left out 30 of 181 windows (train)" in caplog.text


def test_settings_win_over_the_config_which_wins_over_the_recipe():
    config = {"seq_len": 12, "pred_len": 9, "horizon": 4, "d_model": 8, "num_epochs": 7, "CI": 0}
    checkpoint = train(FRAME, config=config, recipe="authors", epochs=1, ff_width=8)
    authors = as_settings(*resolve({"lookback": 1, "horizon": 1, "channels": 1}, "authors"))
    assert as_settings(checkpoint.config, checkpoint.training) == authors | {
        "lookback": 12,
        "horizon": 4,
        "channels": 3,
        "width": 8,
        "ff_width": 8,
        "epochs": 1,
        "channel_independent": False,
    }


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"moving_avg": 4}, "must be odd"),
        ({"k": 9}, "cannot exceed"),
        ({"threshold": 0.99}, "threshold"),
        ({"lookback": 10**9}, "<= 65536"),
        ({"channels": 10**6}, "<= 10000"),
        ({"width": 16384, "ff_width": 16384}, "the limit is"),
        ({"loss": "l3"}, "choose from mae, mse, huber"),
        ({"lr": float("nan")}, "learning_rate"),
        ({"seq_len": 3, "lookback": 4}, "given twice"),
    ],
)
def test_bad_settings_are_named(settings, phrase):
    with pytest.raises(ConfigError, match=phrase):
        resolve(TINY | {"channels": 2} | read_settings(settings))


def test_schedules_follow_the_authors():
    def rates(schedule):
        config = resolve(TINY | {"channels": 1, "learning_rate": 1, "schedule": schedule})[1]
        return [scheduled_rate(config, finished) for finished in range(6)]

    assert rates("type1") == [1, 1, 0.5, 0.25, 0.125, 0.0625]
    assert rates("type3") == pytest.approx([1, 1, 1, 1, 0.9, 0.81])
    assert rates("constant") == [1] * 6


def test_a_checkpoint_is_plain_data_with_a_bounded_stretch_of_rows(tmp_path):
    train(make_frame(5000), tmp_path / "m.pt", split="0.1,0.9,0", epochs=1, **TINY)
    content = torch.load(tmp_path / "m.pt", weights_only=True)
    assert content["format_version"] == 5
    assert content["validation_rows"].shape == (4096 + 29, 3)


def test_the_windows_kept_for_the_gates_fit_their_budget_and_keep_their_values():
    rows = np.arange(3000, dtype=np.float32)[:, None].repeat(2048, 1)
    kept = keep_for_parity(Windows(rows, np.arange(2971), 24, 6))
    assert kept.values.shape == (2048, 2048)
    assert kept.future()[-1, :, 0].tolist() == list(range(2994, 3000))


def test_damaged_and_newer_checkpoints_are_refused(trained, tmp_path):
    whole = trained.pt.read_bytes()
    middle = whole.index(trained.checkpoint.weights["head.bias"].numpy().tobytes())
    for content in (whole[:5000], whole[:middle] + b"\0\0\0\0" + whole[middle + 4 :]):
        with pytest.raises(ModelFileError, match="damaged"):
            Checkpoint.load(content)
    content = torch.load(trained.pt, weights_only=True)
    absurd = content["header"].replace('"width":16', '"width":8192')
    for change, phrase in (
        ({"format_version": 6}, "Upgrade"),
        ({"header": absurd}, "settings need"),
    ):
        torch.save(content | change, tmp_path / "m.pt")
        with pytest.raises(ModelFileError, match=phrase):
            Checkpoint.load(tmp_path / "m.pt")


def test_a_step_never_reads_a_value_back_from_the_device(monkeypatch):
    """Meta tensors hold no values, so any wait for one raises."""
    checkpoint, meta = random_checkpoint(windows=40), torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.optim, "Adam", lambda *_, **__: Mock())  # It has no meta kernel.
    batches = Batches(checkpoint.validation, meta, share_cut_short=0.5)
    trainer = Trainer(checkpoint.module().to(meta), checkpoint.training, batches)
    (which, _) = trainer.batches.split(np.arange(40), 32)
    assert which.is_meta
    assert trainer.step(trainer.batches.gather(which)).is_meta


@pytest.mark.slow
def test_a_refit_learns_from_the_newest_rows_and_keeps_the_model_to_score(tmp_path):
    frame = make_frame(600)
    frame.loc[430:, "a"] = 20 + 5 * (frame.index[430:] % 3 == 0)  # a pattern that only they have
    refitted = train(
        frame, tmp_path / "m.pt", refit=True, epochs=6, **TINY | {"learning_rate": 0.01}
    )
    before = Checkpoint.load(tmp_path / "m.before-refit.pt")
    assert same_weights(before, train(frame, epochs=6, **TINY | {"learning_rate": 0.01}))
    assert refitted.epochs == before.epochs
    assert refitted.intervals != before.intervals
    assert (refitted.schema.refit, refitted.schema.training_end) == (True, "2024-01-25T23:00:00")
    after, earlier = (
        evaluate(tmp_path / name, frame, part="train", split="1,0,0")
        for name in ("m.pt", "m.before-refit.pt")
    )
    assert after["mse"] < earlier["mse"] / 2
    assert after["seen"]["windows"] == after["windows"] > earlier["seen"]["windows"]


def test_fine_tuning_keeps_the_layout_and_warns_of_validation_rows_that_were_learned(
    tmp_path, caplog
):
    long = make_frame(300).melt("date")
    layout = TableOptions(series_column="variable", value_column="value")
    train(long, tmp_path / "m.pt", table=layout, refit=True, epochs=1, **TINY)
    assert "narrows the intervals" not in caplog.text
    assert train(long, init=tmp_path / "m.pt", epochs=1).schema.series_column == "variable"
    assert "narrows the intervals" in caplog.text

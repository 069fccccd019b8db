"""The origins of a backtest keep to the local clock."""

import pandas as pd

from duet_export import evaluate


def test_whole_days_follow_the_local_clock(trained, tmp_path):
    times = pd.date_range("2024-03-01", periods=1500, freq="h", tz="Europe/Berlin")
    frame, path = trained.frame.assign(date=times), tmp_path / "f.parquet"
    evaluate(trained.onnx, frame, from_time="2024-03-25 12:00", every=24, forecasts=path)
    assert set(pd.read_parquet(path).cutoff.dt.hour) == {11}

"""Tables of flags, one-hot columns, constants, copies and steps, and a check of an export on one.

python -m tests.export.parity.degenerate_tables COUNT runs it on many.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from duet_core import train
from duet_export import Forecaster, ParityError, export_onnx
from duet_export.reference.near_ties import near_ties
from duet_export.reference.oracle import Oracle
from tests.support import SMALL

ROWS = 700


def make_table(generator):
    time = np.arange(ROWS)

    def sensor():
        level, size = generator.choice([0, 20, 1000]), generator.choice([1, 10])
        wave = np.sin(time / generator.uniform(2, 9)) + generator.normal(0, 0.3, ROWS)
        return (level + size * wave).round(2)

    def flags():
        rate = generator.choice([0.003, 0.02, 0.2])
        return [generator.random(ROWS) < rate for _ in range(generator.integers(2, 9))]

    def alarms():
        first, apart = generator.integers(50, 300), generator.integers(1, 9)
        return [np.isin(time, [first + apart * n, first + 330 + apart * n]) for n in range(3)]

    def one_hot():
        count, length = generator.choice([3, 4, 7, 12, 24]), generator.choice([1, 1, 2, 24])
        return [time // length % count == n for n in range(count)]

    def constants():
        return [np.full(ROWS, generator.choice([0, 0.1, 7, 1e4])) for _ in range(3)]

    def copies():
        source = sensor()
        return [source, source, source * 1.8 + 32, -source / 12][: generator.integers(2, 5)]

    def steps():
        return [5.0 * (time > generator.integers(ROWS)) for _ in range(generator.integers(2, 6))]

    kinds = [flags, alarms, one_hot, constants, copies, steps]
    columns = [sensor() for _ in range(generator.integers(0, 4))]
    for index in generator.choice(len(kinds), generator.integers(1, 4), replace=False):
        columns += kinds[index]()
    return pd.DataFrame(np.stack(columns, 1).astype(float)).add_prefix("c")


def compare_on_every_window(seed, folder):
    """Counts of windows: all, those off by a true near-tie, and those off with no such excuse."""
    generator = np.random.default_rng(seed)
    table, lookback = make_table(generator), int(generator.choice([24, 48, 96]))
    settings = SMALL | {"lookback": lookback, "horizon": 6, "epochs": 1, "batch_size": 128}
    checkpoint = train(table, folder / "m.pt", seed=seed, **settings)
    target = str(generator.choice(["onnxruntime", "tensorrt"]))
    distances = export_onnx(folder / "m.pt", folder / "m.onnx", target=target)["distances"]

    windows = np.lib.stride_tricks.sliding_window_view(table.to_numpy("f4"), lookback, 0)
    windows, scaler = np.ascontiguousarray(windows.transpose(0, 2, 1)), checkpoint.scaler
    actual, expected = (Forecaster.load(folder / n).predict(windows) for n in ("m.onnx", "m.pt"))
    allowed = 1e-4 * np.maximum(1, np.abs(scaler.scale(expected))) * scaler.std
    off = (np.abs(actual - expected) > allowed + 2 * np.spacing(np.abs(expected))).any((1, 2))
    oracle = Oracle(checkpoint)
    truths = (oracle.truth({"history": window[None]}) for window in windows[off])
    # An exact tie is no excuse, since every runtime breaks it alike.
    ties = sum(any(flip.margin > 0 for flip in near_ties(truth, 0.5)) for truth in truths)
    counts = {"windows": len(windows), "near ties": ties, "wrong": int(off.sum()) - ties}
    return Counter(counts | {distances: 1})


if __name__ == "__main__":
    total = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for one in range(int(sys.argv[1])):
            try:
                found = compare_on_every_window(one, Path(scratch))
            except ParityError as error:
                found = Counter(refused=1)
                print(one, error)
            if found["near ties"] or found["wrong"] or found["float64"]:
                print(one, dict(found), flush=True)
            total += found
    print(dict(total))

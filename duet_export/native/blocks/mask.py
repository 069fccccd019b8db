"""The channel mask: spectra, their distances, and the pairs that are kept."""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.model.constants import DISTANCE_EPSILON, DISTANCE_FLOOR, MAX_PROBABILITY
from duet_export.graph.folding import half_fourier
from duet_export.native.blob import DenseLayer, padded, padded_rows
from duet_export.native.declarations import Declarations


def parities(config: ModelConfig) -> int:
    """Return 2 if the spectrum's even and odd bins are computed apart, and 1 otherwise.

    Apart, the window is folded in half twice, so its length must be a multiple of four.
    """
    return 2 if config.lookback % 4 == 0 else 1


def declare(c: Declarations) -> None:
    """Declare what mask.h needs."""
    config = c.config
    c.macro("BINS", config.bins, "A spectrum has this many frequencies.")
    c.macro("PARITIES", parities(config), "With 2, even and odd bins are computed apart.")
    # Doubtful decisions are taken again in float64, so these must not be rounded to float32.
    c.double_macro("MASK_THRESHOLD", config.threshold)
    c.double_macro("MAX_PROBABILITY", MAX_PROBABILITY)
    c.double_macro("DISTANCE_EPSILON", DISTANCE_EPSILON)
    c.double_macro("DISTANCE_FLOOR", DISTANCE_FLOOR)

    fourier = _fourier_layers(config)
    c.dense_array("fourier", fourier, "These are the cosines and then the sines of each parity.")
    angles = 2 * np.pi * np.arange(config.lookback) / config.lookback
    c.doubles("cosines", np.cos(angles), "[step]: of one turn over the window")
    c.doubles("sines", np.sin(angles), "[step]: of one turn over the window")

    series = c.most_series
    channels = config.channels
    folded_steps, bins_per_part = fourier[0].weight.shape
    spectra = (series, padded(config.bins))
    c.buffer("folded", (series, padded(folded_steps)), "[series][step]: the folded history")
    c.buffer(
        "waves",
        (len(fourier), series, padded(bins_per_part)),
        "[part][series][bin of its parity]: the result of each Fourier layer",
    )
    c.buffer("spectra", spectra, "[series][bin]: the amplitudes")
    c.buffer("projected", spectra, "[series][bin]: the amplitudes times the learned metric")
    c.buffer("attends", (series, channels), "[series][channel]: the mask", "bool")
    if config.reads_raw_windows:
        histories = (series, padded(config.lookback))
        c.buffer("table_values", histories, "[series][step]: in the table's units, centred")
        c.buffer("table_mean", (series,), "[series]: the mean that was taken out of those")

    # These serve one window at a time.
    c.buffer("squared_lengths", (channels,), "[channel]: of its projected spectrum", "double")
    c.buffer("squared_distances", (channels, channels), "[channel][channel]", "double")
    c.buffer("exact_values", (config.lookback,), "[step]: one scaled history", "double")
    c.buffer("exact_spectrum", (config.bins,), "[bin]: its amplitudes", "double")
    c.buffer("exact_projected", (channels, config.bins), "[channel][bin]", "double")


def _fourier_layers(config: ModelConfig) -> list[DenseLayer]:
    """Return the layers from a folded history to the real and imaginary parts of its bins."""
    count = parities(config)
    layers = []
    for parity in range(count):
        for waves in half_fourier(config.lookback):
            folded_steps = len(waves) // count
            # The bins are padded before they are dealt out, so that the padding comes out as zero.
            layers.append(DenseLayer(padded_rows(waves[:folded_steps])[:, parity::count]))
    return layers

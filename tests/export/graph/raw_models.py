"""Models that read raw windows, in any shape, with every weight off its initial value."""

import numpy as np
import torch
from msgspec.structs import replace

from duet_core import Checkpoint
from duet_core.config import ModelConfig, TrainConfig
from duet_core.data.known import cardinalities
from duet_core.data.regression import StoredRegression
from duet_core.data.schema import Scaler, Schema
from duet_core.data.windows import Windows
from duet_core.head_config import PRETRAINED, RegressionConfig
from duet_core.model.duet import Duet
from duet_core.model.pretrained import untrained_weights
from duet_export.reference import probes

SIZES = {"season": 6, "lookback": 100, "horizon": 8, "channels": 2, "sums": True}
NO_BODY = {"body": False, "experts": 1, "top_k": 1, "router_width": 8}
BODY = {"body": True, "experts": 3, "top_k": 2, "width": 16, "ff_width": 16, "layers": 1}


def _regression(known, channels, generator, is_rich):
    """A number gets a straight column and a bent one, and a category two of its values.

    A rich one also has tails, takes its first category for the day type, and lets numbers linger.
    """
    of_categories = []
    of_numbers = []
    for index, feature in enumerate(known):
        if feature.categories:
            of_categories += [(index, 0, 0), (index, 1, 1)]
        else:
            of_numbers += [(index, -3, 3), (index, 0.5, 3)]
    lingering = of_numbers[:1] if is_rich else []
    columns = of_categories + of_numbers + lingering
    features, low, high = np.array(columns).T
    return StoredRegression(
        config=RegressionConfig(
            features=tuple(map(int, features)),
            has_day_types=is_rich and bool(of_categories),
            lingering_columns=len(lingering),
            lingering_lags=(1, 2, 4) if lingering else (),
            has_tails=is_rich,
        ),
        low=low,
        high=high,
        stored=generator.normal(0, 0.02, (channels, len(columns))),
        proportional=(np.arange(channels)[:, None] % 2 == 0).astype(float),
    )


def raw_checkpoint(
    known=(), regression=True, network=False, median=False, mean=0.0, std=1.0, windows=0, **settings
):
    settings = SIZES | NO_BODY | settings
    generator = np.random.default_rng(0)
    stored = None
    if known and regression:
        stored = _regression(known, settings["channels"], generator, regression != "plain")
    head = replace(
        PRETRAINED,
        regression=RegressionConfig() if stored is None else stored.config,
        known_network=network,
        point_is_median=median,
    )
    fixed = {"head": "seasonal", "window_units": True, "consistent_sums": True, "heads": 1}
    fixed |= {"quantiles": head.grid, "head_config": head, "cardinalities": cardinalities(known)}
    config = ModelConfig(**fixed | settings)
    spread = std * generator.uniform(0.5, 2, config.channels)
    level = mean + spread * generator.normal(size=config.channels)
    scaler = Scaler(level, spread).with_known(known)

    torch.manual_seed(0)
    weights = {
        name: weight + 0.05 * torch.randn_like(weight)
        for name, weight in Duet(config).state_dict().items()
    }
    for name, weight in untrained_weights(config, scaler, scaler.std, stored).items():
        weights[name] = torch.from_numpy(weight)
        if name.startswith(("seasonal.", "of_channel")):
            weights[name] = weights[name] + 0.002 * torch.randn_like(weights[name])
    return Checkpoint(
        config=config,
        training=TrainConfig(),
        weights=weights,
        scaler=scaler,
        schema=Schema(channels=tuple(f"c{index}" for index in range(config.channels)), known=known),
        validation=_windows(config, scaler, windows, generator) if windows else None,
    )


def _windows(config, scaler, count, generator):
    """Windows over noisy waves, in which one cell in fifty is absent."""
    time = np.arange(config.lookback + config.horizon + count - 1)[:, None]
    rows = np.sin(time / generator.uniform(2, 9, config.channels))
    rows = scaler.unscale(rows + generator.normal(0, 0.3, rows.shape)).astype(np.float32)
    rows[generator.random(rows.shape) < 0.02] = np.nan
    known = None
    if scaler.known is not None:
        drawn = np.concatenate(probes.ordinary_known(config, count, generator))[: len(rows)]
        known = scaler.known.unscale(drawn).astype(np.float32)
    return Windows(rows, np.arange(count), config.lookback, config.horizon, known=known)

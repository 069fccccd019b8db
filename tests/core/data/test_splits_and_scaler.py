import numpy as np
import pytest

from duet_core.data.schema import Scaler, Split
from duet_core.errors import ConfigError


def test_splits_round_as_in_the_paper():
    assert Split().bounds(966, "validation") == (675, 772)
    assert Split((0.6, 0.2, 0.2), 14_400).bounds(17_420, "validation") == (8640, 11_520)
    assert Split().bounds(10, "test") == (8, 10)  # 0.7 + 0.1 is below 0.8 in floating point
    with pytest.raises(ConfigError, match="add up to 1"):
        Split().changed("0.6,0.2,0.1", None)


def test_a_constant_channel_scales_to_exactly_zero():
    scaler = Scaler.fit(np.stack([np.full(1000, 0.1), np.arange(1000.0)], 1))
    assert scaler.std[0] == 1
    assert scaler.scale(np.float32([0.1, 0]))[0] == 0

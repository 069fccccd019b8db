"""The kinds of table that pretraining draws: their seasons, families and shares."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from duet_core.data.arrays import Floats
from pretraining.simulator.economy import booms, business, climate, market, outbreaks
from pretraining.simulator.machines import endings, regular, sensor
from pretraining.simulator.parts import Parts
from pretraining.simulator.trade import counts, daily, promoted
from pretraining.simulator.within_day import (
    commuting,
    demand,
    opening_hours,
    sunshine,
    weather,
    workload,
)

Family = Callable[[Parts], Floats]
Mixture = dict[Family, float]  # It has each family's share of the series.

_WITHIN_DAY: Mixture = {
    demand: 0.21,
    sensor: 0.15,
    commuting: 0.13,
    weather: 0.11,
    sunshine: 0.05,
    opening_hours: 0.07,
    workload: 0.09,
    counts: 0.04,
    market: 0.015,
    regular: 0.115,
    endings: 0.02,
}
_BY_DAY: Mixture = {
    daily: 0.3,
    counts: 0.22,
    climate: 0.12,
    promoted: 0.06,
    sensor: 0.06,
    market: 0.06,
    regular: 0.08,
    endings: 0.08,
    booms: 0.02,
}
_BY_WEEK: Mixture = {
    business: 0.39,
    outbreaks: 0.2,
    climate: 0.09,
    promoted: 0.1,
    sensor: 0.04,
    counts: 0.06,
    market: 0.04,
    regular: 0.04,
    endings: 0.02,
    booms: 0.02,
}
_BY_MONTH: Mixture = {
    business: 0.55,
    outbreaks: 0.04,
    sensor: 0.03,
    counts: 0.06,
    market: 0.02,
    regular: 0.26,
    endings: 0.025,
    booms: 0.015,
}
_WITHOUT_SEASON: Mixture = {
    business: 0.39,
    sensor: 0.21,
    counts: 0.06,
    promoted: 0.04,
    market: 0.08,
    regular: 0.11,
    endings: 0.07,
    booms: 0.04,
}
_WITH_ANY_SEASON: Mixture = {
    regular: 0.34,
    sensor: 0.28,
    workload: 0.17,
    demand: 0.1,
    counts: 0.07,
    endings: 0.04,
}


@dataclass(frozen=True)
class Frequency:
    """One kind of table."""

    season: int
    long_season: int
    families: Mixture
    usual_horizon: int
    share: float  # Of all draws.

    def simulate(self, draw: Parts) -> Floats:
        """Return `draw.count` series, from all of the families."""
        shares = np.array(list(self.families.values()))
        numbers = draw.random.multinomial(draw.count, shares / shares.sum())
        series = [
            family(replace(draw, count=int(number)))
            for family, number in zip(self.families, numbers, strict=True)
            if number
        ]
        return np.concatenate(series, dtype=np.float32)


# These stand for the seasons that no calendar gives, and share a tenth of all draws.
_OTHER_SEASONS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 21, 25, 28, 30, 45, 60, 100, 168, 365, 1440)

FREQUENCIES = (
    Frequency(1, 0, _WITHOUT_SEASON, 10, 0.1),
    Frequency(2, 0, _BY_MONTH, 4, 0.005),  # Half-years.
    Frequency(4, 0, _BY_MONTH, 8, 0.075),  # Quarters.
    Frequency(12, 0, _BY_MONTH, 14, 0.16),  # Months.
    Frequency(26, 0, _BY_WEEK, 13, 0.007),  # Fortnights.
    Frequency(52, 0, _BY_WEEK, 20, 0.085),  # Weeks.
    Frequency(5, 260, _BY_DAY, 20, 0.02),  # Business days.
    Frequency(7, 364, _BY_DAY, 28, 0.16),  # Days.
    Frequency(4, 28, _WITHIN_DAY, 16, 0.007),  # Six hours.
    Frequency(8, 56, _WITHIN_DAY, 24, 0.007),  # Three hours.
    Frequency(12, 84, _WITHIN_DAY, 36, 0.007),  # Two hours.
    Frequency(24, 168, _WITHIN_DAY, 60, 0.22),  # Hours.
    Frequency(48, 336, _WITHIN_DAY, 96, 0.03),  # Half-hours.
    Frequency(96, 672, _WITHIN_DAY, 96, 0.035),  # Quarter-hours.
    Frequency(144, 1008, _WITHIN_DAY, 144, 0.02),  # Ten minutes.
    Frequency(288, 2016, _WITHIN_DAY, 216, 0.03),  # Five minutes.
    Frequency(1440, 10_080, _WITHIN_DAY, 360, 0.045),  # Minutes.
    Frequency(360, 8640, _WITHIN_DAY, 120, 0.005),  # Ten seconds, whose season is the hour.
    Frequency(60, 3600, _WITHIN_DAY, 60, 0.005),  # Seconds, whose season is the minute.
    *(
        Frequency(season, 0, _WITH_ANY_SEASON, min(max(season, 12), 96), 0.1 / len(_OTHER_SEASONS))
        for season in _OTHER_SEASONS
    ),
)

"""The sizes and constants that fix the seasonal head's function.

A model stores its own copy, so that a later release can change the head and still run the model.
"""

from msgspec import Struct

# These counts follow from the tables of `duet_core.model.lags`, which every stored head shares.
FILTER_LAGS = 6  # Each of the two filters reads so many earlier rows.
RESIDUAL_KINDS = 4  # The filter across cycles has so many outputs.
RULES_PER_KIND = 6  # The filter within a cycle has so many outputs.
MEMORIES = 3  # Each rule's errors are averaged with a short, a middling and a long memory.
RULE_ERRORS = RESIDUAL_KINDS * RULES_PER_KIND * MEMORIES
WINDOW_EXPERTS = 47  # These are the newest level, and changes from it.
STEP_EXPERTS = 24  # These are signed, and differ from step to step.
SCATTERS = 8  # These say how far each recent cycle lay from the usual value of a step's phase.
WINDOW_FACTS = 8  # The network is told so many things about the season and the lookback.
STEP_FACTS = 8  # It is told so many things about each step's distance.
AGE_BANDS = 11  # It is told how much was seen in so many stretches of the past.

# The statistics of a window are the rules' errors, the unit, the distance to zero, the skew at
# each memory, and the share of rows that are off zero at each memory.
STATISTICS = RULE_ERRORS + 2 + 2 * MEMORIES

# A head that reads raw windows is also told on how much each kind of error rests, how much was
# seen in each age band, the share and the side of outliers at each memory, the size of the
# largest outlier, the number of readings, and whether the window rests on zero.
RAW_STATISTICS = RESIDUAL_KINDS * MEMORIES + AGE_BANDS + 2 * MEMORIES + 3


class WindowConfig(Struct, frozen=True, kw_only=True):
    """How a raw window is read. Distances are in widths of the bulk, which holds most readings."""

    # A reading of this size is no measurement. It counts as absent, as a NaN does.
    largest_reading: float = 1e30
    # A move is no outlier once this many of the newest readings share it.
    lasting_readings: int = 3
    # A reading this many times the size that now recurs is a burst, or is in other units. It is
    # a power of two, so that the comparison is exact in every precision.
    burst_ratio: float = 64.0
    # The bulk is never narrower than this share of its level, so a flat series may still move.
    least_width: float = 0.01
    # A reading counts in full up to the first distance beyond the bulk, and not at all from the
    # second. Ordinary noise, even with heavy tails, seldom passes the first.
    trusted_distance: float = 2.0
    ignored_distance: float = 5.0
    # A window's spread is at least this share of the bulk's width, which float32 still resolves.
    least_spread: float = 1e-4
    # One reading says nothing of the spread, so it gets this share of its level. The share falls
    # with the cube of the number of readings.
    lone_spread: float = 0.3
    # A window rests on zero if its highest reading is this many times its lowest, or more.
    resting_ratio: float = 16.0
    # A phase's usual value shrinks to zero once its readings weigh about this little.
    profile_prior: float = 0.02
    # A filled row takes what its neighbours add, with these weights at 1, 2 and 3 rows' distance.
    neighbour_weights: tuple[float, ...] = (1.0, 0.25, 0.0625)
    # What they add shrinks to zero once the neighbours weigh about this little.
    neighbour_prior: float = 0.05
    # A filled row counts this much in the rules' errors, so that they exist in an empty stretch.
    filled_weight: float = 0.003


class RegressionConfig(Struct, frozen=True, kw_only=True):
    """The regression on known values within a window."""

    # Its columns are chosen for each table, and each reads the known value at this place. Without
    # any, it does not run.
    features: tuple[int, ...] = ()
    # The first column may be a flag that tells two types of day apart, such as working days and
    # days off. Each phase of the season then gets an effect of its own from it.
    has_day_types: bool = False
    # Such an effect shrinks towards the stored one, which counts as so many switches of type.
    day_type_prior: float = 0.15
    # The last so many columns linger: each reads the mean of its number now and at these lags.
    lingering_columns: int = 0
    lingering_lags: tuple[int, ...] = ()
    # A window may steepen or flatten the stored effect at each end of its range, as a price soars
    # when demand nears capacity. Each of these two tails covers this share of the range.
    has_tails: bool = False
    tail: float = 0.3
    # Each row is fitted less this share of the row before, since the head forecasts what lasts.
    persistence: float = 0.8
    # A coefficient is pulled towards the stored one by this share of its own information. It
    # also bounds the system's condition, so that float32 can solve it.
    ridge: float = 0.05
    # The stored coefficient weighs as much as this many swings over a column's whole range.
    prior_swings: float = 2.0
    # A column that moves less than this in the window, in standard deviations of the table,
    # would be read from its rounding.
    least_range: float = 2e-3
    # The window's correction reaches this share of a column's range beyond that range.
    margin: float = 0.5
    # A reading counts less the further it lies beyond the bulk, up to this many of its widths.
    furthest: float = 1e3
    # The solver squares its matrix so often. It then errs by under 1e-7 with 26 unknowns.
    squarings: int = 13

    @property
    def columns(self) -> int:
        """The number of columns whose coefficients a model stores."""
        return len(self.features)

    @property
    def unknowns(self) -> int:
        """The number of coefficients that each window fits."""
        return self.columns + 2 if self.has_tails else self.columns


class HeadConfig(Struct, frozen=True, kw_only=True):
    """Everything about a seasonal head that its weights were learned for.

    The defaults describe a head that needs full windows. New models start from `PRETRAINED`.
    """

    # Without this, the head expects a full and clean window, and its host must pad and fill.
    window: WindowConfig | None = None
    regression: RegressionConfig = RegressionConfig()
    # Training adds the network of `duet_core.model.known`. An untrained model has none.
    known_network: bool = True
    # The point forecast is the median if this is true, and otherwise the mean.
    point_is_median: bool = False

    # The head computes these quantiles, and a model's own are interpolated between them.
    grid: tuple[float, ...] = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)
    window_width: int = 128  # This is the size of a window's summary.
    step_width: int = 32  # This is the size of a step's state.
    step_blocks: int = 2  # A step's state passes through so many residual blocks.

    # The head reads so many cycles, or so many long seasons if those are more rows.
    cycles: int = 23
    long_seasons: int = 3
    # A series without a season is cut into cycles of this many rows.
    plain_cycle: int = 6
    # The rules are scored on so many cycles, within these bounds on the rows. A raw window's are
    # also scored on a whole long season.
    scored_cycles: int = 14
    fewest_scored: int = 72
    most_scored: int = 1024

    # The head's unit is the mean of the first so many of the rules' errors.
    unit_errors: int = RULE_ERRORS
    # This is added to each error, in standard deviations of the window, so that it has a log.
    error_floor: float = 0.004
    # A row within this many standard deviations of zero counts as partly at zero.
    near_zero: float = 0.25
    # The network reads a distance to zero of over this many units as merely far.
    far_from_zero: float = 1e3
    # It reads an expert of over this many units as merely large.
    reach: float = 4.0

    @property
    def reads_raw_windows(self) -> bool:
        """Whether the model itself deals with absent cells, outliers and units."""
        return self.window is not None

    @property
    def window_features(self) -> int:
        """The number of a window's experts that the network mixes."""
        # The level gives way to the distances to the window's mean and to zero.
        return WINDOW_EXPERTS + 1

    @property
    def step_features(self) -> int:
        """The number of values that the network reads and weighs at each step."""
        return STEP_EXPERTS + SCATTERS

    @property
    def statistics(self) -> int:
        """The number of statistics that describe a window to the network."""
        return STATISTICS + RAW_STATISTICS if self.reads_raw_windows else STATISTICS

    @property
    def steering(self) -> int:
        """The outputs of the window's network: a gain, a shift, each block's bias, and gates."""
        return (2 + self.step_blocks) * self.step_width + self.window_features


# The weights that ship with the package were learned for this head.
PRETRAINED = HeadConfig(
    window=WindowConfig(),
    grid=(0.0005, 0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995, 0.9995),
    window_width=192,
    # The rules that look a long season back are left out, since their errors are often huge.
    unit_errors=(RESIDUAL_KINDS - 1) * RULES_PER_KIND * MEMORIES,
    error_floor=0.002,
)

"""Every model and training setting, with its limits, its flag and the authors' name and value.

`ModelConfig` and `TrainConfig` are complete and checked. `Settings` holds only some values, such
as those that a user gave, and `resolve` completes them from a recipe.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

import msgspec
from msgspec import Meta, Struct

from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.head_config import HeadConfig
from duet_core.messages import option

# These limits keep a mistyped size, or a hostile file, from asking for all of the memory.
MAX_CHANNELS = 10_000
MAX_STEPS = 65_536
MAX_QUANTILES = 31
# One ONNX file holds 2 GB, which is this many float32 weights.
MAX_PARAMETERS = 500_000_000
# Running totals are a product with a triangle of horizon x horizon values.
MAX_SUMMED = 2048
# The last layers of the known values' network hold this many values for one window at most.
MAX_CORRECTED = 2**22
# The channel mask never keeps a pair with a higher probability, so a threshold must lie below it.
MAX_THRESHOLD = 0.99

# The pretrained head has at least this many weights.
_SEASONAL_WEIGHTS = 79_000

# The pretrained head computes these quantiles.
GRID = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)

# Quantile levels are rounded to this many decimals, so that 1 - 0.9 and 0.1 are one level.
_QUANTILE_DECIMALS = 6

Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Few = Annotated[int, Meta(ge=1, le=128)]
Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Threshold = Annotated[float, Meta(gt=0, lt=MAX_THRESHOLD)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]
Head = Literal["seasonal", "linear"]
Activation = Literal["gelu", "relu"]
Loss = Literal["mae", "mse", "huber"]
Schedule = Literal["type1", "type3", "constant", "cosine"]


class Flag(NamedTuple):
    """Marks a setting that the command line takes."""

    help: str
    authors: str | None = None  # This is its name in the authors' configs, if that differs.
    metavar: str | None = None


def flags(kind: type) -> dict[str, tuple[Any, Flag]]:
    """Return the plain type and the flag of each field that has one."""
    found = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        parts = get_args(hint)
        if not (parts and isinstance(parts[-1], Flag)):
            continue
        # A switch that may be left open is still a switch.
        plain_type = bool if parts[0] == bool | None else parts[0]
        found[name] = (plain_type, parts[-1])
    return found


def choices(kind: Any) -> tuple[str, ...]:
    """Return the words that a Literal type allows, also inside a union."""
    if isinstance(kind, str):
        return (kind,)
    return tuple(word for part in get_args(kind) for word in choices(part))


def listed_quantiles(given: object) -> list[float]:
    """Return distinct quantiles in the order given, from numbers or from text such as 0.1,0.9."""
    advice = f"{option('quantiles')} takes numbers strictly between 0 and 1, such as 0.1,0.5,0.9"
    parts: Iterable[Any]
    if isinstance(given, str):
        parts = given.split(",")
    elif isinstance(given, Iterable):
        parts = given
    else:
        parts = [given]
    try:
        quantile_levels = [round(float(part), _QUANTILE_DECIMALS) for part in parts]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{advice}; got {given!r}") from error
    for quantile_level in quantile_levels:
        if not 0 < quantile_level < 1:
            raise ConfigError(f"{advice}; got {quantile_level:g}")
        if quantile_levels.count(quantile_level) > 1:
            raise ConfigError(f"{option('quantiles')} has {quantile_level:g} more than once")
    return quantile_levels


def checked_quantiles(given: object) -> tuple[float, ...]:
    """Return the quantiles for a model to learn: in rising order, and with the median."""
    quantile_levels = listed_quantiles(given)
    if not quantile_levels:
        return ()
    with_median = sorted({*quantile_levels, 0.5})
    if len(with_median) > MAX_QUANTILES:
        raise ConfigError(f"{option('quantiles')} takes {MAX_QUANTILES} at most, with the median")
    return tuple(with_median)


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Everything that fixes the model's function, apart from its weights."""

    lookback: Annotated[Steps, Flag("Rows of history that a forecast reads.", "seq_len")]
    horizon: Annotated[Steps, Flag("Steps to forecast.", "pred_len")]
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]

    head: Annotated[Head, Flag("The pretrained head, or the paper's.")] = "linear"
    season: Annotated[Steps, Flag("Rows in a season; 1 is none.  [default: from the table]")] = 1
    long_season: Annotated[Whole, Flag("Rows in a longer season, such as a week; 0 is none.")] = 0

    body: Annotated[bool, Flag("Put DUET's experts and transformer under the head.")] = True
    width: Annotated[Width, Flag("The width of a channel's token.", "d_model")] = 512
    ff_width: Annotated[Width, Flag("The width of the feed-forward layers.", "d_ff")] = 2048
    layers: Annotated[Few, Flag("The layers of the channel transformer.", "e_layers")] = 2
    heads: Annotated[Few, Flag("The attention heads in each layer.", "n_heads")] = 8
    experts: Annotated[Few, Flag("How many linear experts there are.", "num_experts")] = 4
    top_k: Annotated[Few, Flag("How many experts read each series.", "k")] = 1
    router_width: Annotated[Width, Flag("The router's hidden width.", "hidden_size")] = 256
    channel_independent: Annotated[bool, Flag("Route each channel separately.", "CI")] = True
    noisy_gating: Annotated[bool, Flag("Add noise to the router in training.")] = True
    moving_average: Annotated[Steps, Flag("Rows in the trend's mean; odd.", "moving_avg")] = 25
    activation: Annotated[Activation, Flag("The feed-forward layers' activation.")] = "gelu"
    dropout: Annotated[Share, Flag("The dropout in the transformer.")] = 0.2
    head_dropout: Annotated[Share, Flag("The dropout on the linear forecast.", "fc_dropout")] = 0.2
    threshold: Annotated[Threshold, Flag("The probability above which a channel attends.")] = 0.5

    # With None, a model that reads raw windows decides for each window whether zero is a floor.
    non_negative: Annotated[bool | None, Flag("Clip at zero.  [default: by the values]")] = None
    # Any other model clips these channels, which training chose, even without `non_negative`.
    clipped_channels: tuple[Annotated[int, Meta(ge=0)], ...] = ()

    # This has each known value's number of categories, which is 0 for a number.
    cardinalities: tuple[Annotated[int, Meta(ge=0, le=1024)], ...] = ()
    known_width: Annotated[Count, Meta(le=1024), Flag("The known values' network's width.")] = 32
    known_level: Annotated[bool, Flag("Let known values' effects depend on the level.")] = True
    known_regression: Annotated[bool, Flag("Fit known values' effects within each window.")] = True

    window_units: Annotated[bool, Flag("Read each window in units of its spread.")] = False
    feed_forward: Annotated[bool, Flag("With one channel, keep the feed-forward blocks.")] = False

    quantiles: Annotated[tuple[float, ...], Flag("Also give these, such as 0.1,0.5,0.9.")] = ()
    sums: Annotated[bool, Flag("Also give the quantiles of running totals.")] = False
    # Whether a total's quantiles keep to what the quantiles of its steps imply.
    consistent_sums: bool = False
    # This is False where nobody asked for the quantiles, so that they only give the bands.
    shows_quantiles: bool = True

    head_config: HeadConfig = HeadConfig()  # The seasonal head's sizes, and how it reads a window.

    # A user's own PyTorch module was traced. Of all these settings, only its three sizes apply.
    traced: bool = False

    def __post_init__(self) -> None:
        self._check_head()
        self._check_body()
        self._check_quantiles()
        self._check_size()

    def _check_head(self) -> None:
        if self.is_seasonal and not (self.window_units and self.quantiles):
            raise ConfigError(
                f"this head needs window units and quantiles; try {option('head', 'linear')}"
            )
        if not (self.body or self.is_seasonal or self.traced):
            raise ConfigError("the linear head reads DUET's body, so it cannot do without it")
        if self.long_season % self.season or self.long_season == self.season:
            raise ConfigError(
                f"{option('long_season')} must be two or more seasons of {self.season}, or 0"
            )

    def _check_body(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.top_k > self.experts:
            raise ConfigError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        if self.moving_average % 2 == 0:
            raise ConfigError(f"moving_average must be odd, got {self.moving_average}")

    def _check_quantiles(self) -> None:
        if self.quantiles != checked_quantiles(self.quantiles):
            raise ConfigError("the quantiles must rise, and hold the median")
        if self.sums and not self.quantiles:
            raise ConfigError(
                f"{option('sums', True)} gives quantiles of running totals, so it needs "
                f"{option('quantiles')}"
            )
        if self.sums and self.horizon > MAX_SUMMED:
            raise ConfigError(f"{option('sums', True)} takes a horizon of {MAX_SUMMED:,} at most")

    def _check_size(self) -> None:
        if self.cardinalities and self.horizon * self.channels * self.known_width > MAX_CORRECTED:
            raise ConfigError(
                f"with known values, horizon x channels x known_width may be {MAX_CORRECTED:,} at "
                f"most, and it is {self.horizon} x {self.channels} x {self.known_width}"
            )
        if self.parameters > MAX_PARAMETERS:
            raise ConfigError(
                f"these sizes need {self.parameters:,} weights; the limit is {MAX_PARAMETERS:,}"
            )

    @property
    def is_seasonal(self) -> bool:
        """Whether the head is the pretrained one."""
        return self.head == "seasonal"

    @property
    def reads_raw_windows(self) -> bool:
        """Whether the model itself handles absent cells, outliers, units and the floor at zero."""
        return self.is_seasonal and self.head_config.reads_raw_windows

    @property
    def has_regression(self) -> bool:
        """Whether known values act through a regression within each window."""
        return self.reads_raw_windows and self.head_config.regression.columns > 0

    @property
    def has_known_network(self) -> bool:
        """Whether known values act through a network that training has fitted."""
        return bool(self.cardinalities) and self.head_config.known_network

    @property
    def window_decides_floor(self) -> bool:
        """Whether a forecast is clipped at zero wherever its window rests on zero."""
        return self.reads_raw_windows and self.non_negative is None

    @property
    def has_mask(self) -> bool:
        """Whether channels attend to each other, which takes a body and at least two of them."""
        return self.body and self.channels > 1

    @property
    def has_layers(self) -> bool:
        """Whether the tokens pass the transformer, or at least its feed-forward blocks."""
        return self.has_mask or (self.body and self.feed_forward)

    @property
    def grid(self) -> tuple[float, ...]:
        """The quantiles that the head computes, from which the model's own are interpolated."""
        return self.head_config.grid if self.is_seasonal else self.quantiles

    @property
    def shown_quantiles(self) -> tuple[float, ...]:
        """The quantiles that a forecast table has unless others are asked for."""
        return self.quantiles if self.shows_quantiles else ()

    @property
    def clipped(self) -> list[bool]:
        """Whether each channel's forecasts and bounds are always clipped at zero."""
        if self.non_negative:
            return [True] * self.channels
        chosen = set(self.clipped_channels)
        return [channel in chosen for channel in range(self.channels)]

    @property
    def quantile_kinds(self) -> int:
        """How many sets of quantiles there are: those of single steps, and any of totals."""
        return 2 if self.sums else 1

    @property
    def increments(self) -> int:
        """The quantile head's outputs for each step: one more than the quantiles, for each kind."""
        if not self.quantiles:
            return 0
        return (len(self.grid) + 1) * self.quantile_kinds

    @property
    def arrays(self) -> int:
        """How many series a forecast has for each channel: the point, and each quantile."""
        return 1 + len(self.quantiles) * self.quantile_kinds

    @property
    def bins(self) -> int:
        """The number of frequencies in a window's spectrum."""
        return self.lookback // 2 + 1

    @property
    def parameters(self) -> int:
        """The number of weights in the matrices, which dwarf the biases."""
        in_head = _SEASONAL_WEIGHTS if self.is_seasonal else 0
        if not self.body:
            return in_head
        # Each expert has a trend and a seasonal matrix, and the router a score and a noise.
        in_encoders = 2 * self.lookback * (self.experts * self.width + self.router_width)
        in_mask = self.bins**2
        in_layer = self.width * (4 * self.width + 2 * self.ff_width)
        outputs_per_step = 1 if self.is_seasonal else 1 + self.increments
        in_outputs = self.width * self.horizon * outputs_per_step
        return in_encoders + in_mask + self.layers * in_layer + in_outputs + in_head


class TrainConfig(Struct, frozen=True, kw_only=True):
    """The settings of training, which leave the model's function alone."""

    loss: Annotated[Loss, Flag("mae aims at the median, mse at the mean.")] = "huber"
    learning_rate: Annotated[Rate, Flag("Adam's rate, at its highest.", "lr")] = 0.02
    schedule: Annotated[Schedule, Flag("How the rate falls.", "lradj")] = "type3"
    batch_size: Annotated[Count, Flag("Windows in a step.")] = 256
    epochs: Annotated[Whole, Flag("The most epochs; 0 trains nothing.", "num_epochs")] = 100
    patience: Annotated[Count, Flag("Stop after this many epochs without progress.")] = 10
    # An epoch is progress if it lowers the validation loss by over this share since the last such.
    least_gain: Share = 0.0
    seed: Annotated[Whole, Flag("The seed of every random draw.")] = 0
    scale: Annotated[bool, Flag("Standardise each channel.", "norm")] = True
    balance_weight: Annotated[Amount, Flag("The weight of the loss that evens out experts.")] = 1.0
    clip_norm: Annotated[Amount, Flag("Clip gradients to this norm; 0 is off.")] = 0.0
    warmup_epochs: Annotated[Amount, Flag("The rate rises over this many epochs.")] = 0.0
    average_epochs: Annotated[Amount, Flag("Keep the weights' mean over so many epochs.")] = 0.0
    anchor: Annotated[
        Share, Flag("How far the saved head is pulled back to its first weights; 0 is not at all.")
    ] = 0.0
    mixed_precision: Annotated[bool, Flag("Use bfloat16 on a GPU.")] = False
    weight_decay: Annotated[Amount, Flag("AdamW's decay of the weights.")] = 0.0
    window_loss: Annotated[bool, Flag("Count each window's error in units of its spread.")] = False


class SettingKeywords(TypedDict, total=False):
    """The settings that have a flag, as keywords. Each field of the two configs has the meaning."""

    lookback: int
    head: Head
    season: int
    long_season: int
    body: bool
    width: int
    ff_width: int
    layers: int
    heads: int
    experts: int
    top_k: int
    router_width: int
    channel_independent: bool
    noisy_gating: bool
    moving_average: int
    activation: Activation
    dropout: float
    head_dropout: float
    threshold: float
    non_negative: bool | None
    known_width: int
    known_level: bool
    known_regression: bool
    window_units: bool
    feed_forward: bool
    quantiles: Sequence[float] | str
    sums: bool
    loss: Loss
    learning_rate: float
    schedule: Schedule
    batch_size: int
    epochs: int
    patience: int
    seed: int
    scale: bool
    balance_weight: float
    clip_norm: float
    warmup_epochs: float
    average_epochs: float
    anchor: float
    mixed_precision: bool
    weight_decay: float
    window_loss: bool


class Settings(SettingKeywords, total=False):
    """Any part of the two configs."""

    horizon: int
    channels: int
    clipped_channels: tuple[int, ...]
    cardinalities: tuple[int, ...]
    consistent_sums: bool
    shows_quantiles: bool
    head_config: HeadConfig
    least_gain: float
    traced: bool


# Settings may come from a mapping or a JSON file, under our names or the authors'.
SettingsSource = Mapping[str, Any] | PathLike

SETTINGS = flags(ModelConfig) | flags(TrainConfig)

# A recipe lists what it changes. The defaults of the two configs are the authors'.
RECIPES: dict[str, Settings] = {
    "authors": {},
    "default": {
        "head": "seasonal",
        "consistent_sums": True,
        "known_level": False,
        "width": 64,
        "ff_width": 128,
        "heads": 1,
        "top_k": 2,
        "router_width": 64,
        "dropout": 0.1,
        "head_dropout": 0.1,
        "loss": "mae",
        "learning_rate": 1e-3,
        "batch_size": 32,
        "patience": 5,
        "balance_weight": 5.0,
        "warmup_epochs": 1.0,
        "average_epochs": 2.0,
    },
}

_FIELDS = {
    field.name: field
    for kind in (ModelConfig, TrainConfig)
    for field in msgspec.structs.fields(kind)
}
# Only `export_module` makes a traced model, so no config may ask for one.
_NAMES_OF_SETTINGS = [name for name in _FIELDS if name != "traced"]
_OUR_NAME = {
    "enc_in": "channels",
    **{flag.authors: name for name, (_, flag) in SETTINGS.items() if flag.authors},
}
_AUTHORS_NAME = {ours: theirs for theirs, ours in _OUR_NAME.items()}

# The authors' configs hold these too, but DUET's code never reads them.
_WITHOUT_EFFECT = frozenset(
    {
        "c_out",
        "d_layers",
        "dec_in",
        "factor",
        "freq",
        "label_len",
        "normalization",
        "num_workers",
        "output_attention",
        "parallel_strategy",
        "patch_len",
        "period_len",
        "seg_len",
        "stride",
        "use_amp",
        "win_size",
    }
)

_Config = TypeVar("_Config", ModelConfig, TrainConfig)


def spelled(name: str) -> str:
    """Return our name for a setting, with the authors' name beside it."""
    return f"{name} ({_AUTHORS_NAME[name]})" if name in _AUTHORS_NAME else name


def not_set(name: str) -> ConfigError:
    """Return the error for a setting that has no default, and was not given."""
    return ConfigError(f"{spelled(name)} is not set: pass {option(name)}")


def read_json_object(path: PathLike) -> dict[str, Any]:
    """Read a JSON file that holds one object."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return msgspec.json.decode(text, type=dict[str, Any])
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path} as a UTF-8 JSON object: {error}") from error


def read_settings(source: SettingsSource | None) -> dict[str, Any]:
    """Read a mapping or a JSON file, and give its settings our names. Values are not checked."""
    if source is None:
        return {}
    given = dict(source) if isinstance(source, Mapping) else read_json_object(source)
    if "horizon" in given:
        # The authors' benchmark overrides `pred_len` with `horizon`.
        given.pop("pred_len", None)
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key in _WITHOUT_EFFECT:
            continue
        name = _OUR_NAME.get(key, key)
        if name not in _NAMES_OF_SETTINGS:
            raise _unknown_setting(key)
        if name == "quantiles":
            value = checked_quantiles(() if value is None else value)
        if name in settings and settings[name] != value:
            raise ConfigError(f"{spelled(name)} is given twice: {settings[name]!r} and {value!r}")
        settings[name] = value
    return settings


def _unknown_setting(key: str) -> ConfigError:
    if similar := difflib.get_close_matches(str(key), [*_NAMES_OF_SETTINGS, *_OUR_NAME], n=1):
        return ConfigError(f"unknown setting {key!r}; did you mean {similar[0]!r}?")
    return ConfigError(f"unknown setting {key!r}; known: {', '.join(_NAMES_OF_SETTINGS)}")


def checked_settings(settings: Mapping[str, Any]) -> Settings:
    """Give each value its setting's type, and refuse any that lies outside its limits."""
    return cast(Settings, {name: _checked_value(name, value) for name, value in settings.items()})


def _checked_value(name: str, value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()  # It is a NumPy scalar.
    try:
        # The conversion is lax, because the authors write CI as 1 and loss as "MAE".
        lowered = value.lower() if isinstance(value, str) else value
        return msgspec.convert(lowered, _FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        allowed = choices(SETTINGS[name][0]) if name in SETTINGS else ()
        advice = f"; choose from {', '.join(allowed)}" if allowed else ""
        raise ConfigError(f"{spelled(name)} = {value!r}: {error}{advice}") from error


def recipe_settings(recipe: str) -> Settings:
    """Return what a recipe changes, or refuse an unknown one."""
    if recipe not in RECIPES:
        raise ConfigError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[recipe]


def resolve(
    settings: Mapping[str, Any], recipe: str = "default"
) -> tuple[ModelConfig, TrainConfig]:
    """Validate `settings`, taking what they leave out from the recipe."""
    merged = {**recipe_settings(recipe), **settings}
    return _config_from(merged, ModelConfig), _config_from(merged, TrainConfig)


def _config_from(settings: Mapping[str, Any], kind: type[_Config]) -> _Config:
    values = {}
    for name in kind.__struct_fields__:
        if name in settings:
            values[name] = _checked_value(name, settings[name])
        elif _FIELDS[name].required:
            raise not_set(name)
    return kind(**values)


def as_settings(*configs: ModelConfig | TrainConfig) -> dict[str, Any]:
    """Return every field of these configs by its name, to list or to compare."""
    settings: dict[str, Any] = {}
    for config in configs:
        settings.update(msgspec.structs.asdict(config))
    return settings

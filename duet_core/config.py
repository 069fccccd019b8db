"""Every model and training setting, with its limits, its flag and the authors' name and value."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta, Struct

from duet_core.errors import ConfigError
from duet_core.files import PathLike
from duet_core.head_config import HeadConfig

MAX_CHANNELS = 10_000
MAX_STEPS = 16_384
MAX_PARAMETERS = 500_000_000  # 2 GB of float32: what one ONNX file can hold
MAX_QUANTILES, MAX_SUMMED = 31, 2048
MAX_CORRECTED = 2**22  # values that the known values' last layers hold for one window
_SEASONAL_WEIGHTS = 79_000
GRID = (0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995)  # the pretrained quantiles

Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Few = Annotated[int, Meta(ge=1, le=128)]
Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Threshold = Annotated[float, Meta(gt=0, lt=0.99)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]
Loss = Literal["mae", "mse", "huber"]
Schedule = Literal["type1", "type3", "constant", "cosine"]


class Flag(NamedTuple):
    """Marks a setting that the command line takes."""

    help: str
    authors: str | None = None  # its name in their configs, if that differs
    metavar: str | None = None


def flags(kind: type) -> dict[str, tuple[Any, Flag]]:
    """Return the plain type and the flag of each field that has one."""
    hints = get_type_hints(kind, include_extras=True)
    parts = {name: get_args(hint) or (hint,) for name, hint in hints.items()}
    return {name: (own[0], own[-1]) for name, own in parts.items() if isinstance(own[-1], Flag)}


def choices(kind: Any) -> tuple[str, ...]:
    """Return the words that a Literal type allows, also inside a union."""
    return (kind,) if isinstance(kind, str) else sum(map(choices, get_args(kind)), ())


def listed_quantiles(given: object) -> list[float]:
    """Return distinct quantiles in the order given, from numbers or from text such as 0.1,0.9."""
    advice = "--quantiles takes shares strictly between 0 and 1, such as 0.1,0.5,0.9"
    several = given if isinstance(given, Iterable) else [given]
    parts: Any = given.split(",") if isinstance(given, str) else several
    try:
        shares = [round(float(one), 6) for one in parts]
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{advice}; got {given!r}") from error
    if outside := [share for share in shares if not 0 < share < 1]:
        raise ConfigError(f"{advice}; got {outside[0]:g}")
    if repeated := [share for share in shares if shares.count(share) > 1]:
        raise ConfigError(f"--quantiles has {repeated[0]:g} more than once")
    return shares


def checked_quantiles(given: object) -> tuple[float, ...]:
    """Return the quantiles for a model to learn: in rising order, and with the median."""
    shares = listed_quantiles(given)
    if len({*shares, 0.5}) > MAX_QUANTILES:
        raise ConfigError(f"--quantiles takes {MAX_QUANTILES} at most, with the median")
    return tuple(sorted({*shares, 0.5})) if shares else ()


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Everything that fixes the model's function, apart from its weights."""

    lookback: Annotated[Steps, Flag("Rows of history that a forecast reads.", "seq_len")]
    horizon: Annotated[Steps, Flag("Steps to forecast.", "pred_len")]
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]
    head: Annotated[Literal["seasonal", "linear"], Flag("Pretrained, or the paper's.")] = "linear"
    season: Annotated[Steps, Flag("Rows in a season; 1 is none.  [default: from the table]")] = 1
    long_season: Annotated[Whole, Flag("Rows in a week of days, or a year of weeks.")] = 0
    body: Annotated[bool, Flag("Put DUET's experts and transformer under the head.")] = True
    width: Annotated[Width, Flag("Of a channel's token.", "d_model")] = 512
    ff_width: Annotated[Width, Flag("Of the feed-forward layers.", "d_ff")] = 2048
    layers: Annotated[Few, Flag("Of the channel transformer.", "e_layers")] = 2
    heads: Annotated[Few, Flag("Of its attention.", "n_heads")] = 8
    experts: Annotated[Few, Flag("How many linear experts there are.", "num_experts")] = 4
    top_k: Annotated[Few, Flag("How many of them a row uses.", "k")] = 1
    router_width: Annotated[Width, Flag("Of the router's hidden layer.", "hidden_size")] = 256
    channel_independent: Annotated[bool, Flag("Route each channel on its own.", "CI")] = True
    noisy_gating: Annotated[bool, Flag("Add router noise in training.")] = True
    moving_average: Annotated[Steps, Flag("The trend's window; odd.", "moving_avg")] = 25
    activation: Annotated[Literal["gelu", "relu"], Flag("Of the feed-forward layers.")] = "gelu"
    dropout: Annotated[Share, Flag("In the transformer.")] = 0.2
    head_dropout: Annotated[Share, Flag("On the forecast.", "fc_dropout")] = 0.2
    threshold: Annotated[Threshold, Flag("Of the channel mask.")] = 0.5
    non_negative: Annotated[bool, Flag("Clip at zero.  [default: by the channel]")] = False
    clipped_channels: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # without non_negative too
    # For each known value, how many categories it has; 0 for a number.
    cardinalities: tuple[Annotated[int, Meta(ge=0, le=1024)], ...] = ()
    known_width: Annotated[Count, Meta(le=1024), Flag("Of the known values' layers.")] = 32
    known_level: Annotated[bool, Flag("Let known values' effects depend on the level.")] = True
    window_units: Annotated[bool, Flag("Read each window in its own units.")] = False
    feed_forward: Annotated[bool, Flag("With one channel, keep the feed-forward blocks.")] = False
    quantiles: Annotated[tuple[float, ...], Flag("Also learn these, such as 0.1,0.5,0.9.")] = ()
    sums: Annotated[bool, Flag("Also the quantiles of running totals.")] = False
    consistent_sums: bool = False  # a total's quantiles keep to what those of its steps imply
    shows_quantiles: bool = True  # False where nobody asked for them, and they only give the bands
    head_config: HeadConfig = HeadConfig()  # The seasonal head's sizes, and how it reads a window.

    def __post_init__(self) -> None:
        if self.is_seasonal and not (self.window_units and self.quantiles):
            raise ConfigError("this head needs window units and quantiles; try --head linear")
        if not (self.body or self.is_seasonal):
            raise ConfigError("the linear head reads DUET's body, so it cannot do without it")
        if self.long_season % self.season or self.long_season == self.season:
            raise ConfigError(f"--long-season must be two or more seasons of {self.season}, or 0")
        if self.width % self.heads:
            raise ConfigError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.top_k > self.experts:
            raise ConfigError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        if self.moving_average % 2 == 0:
            raise ConfigError(f"moving_average must be odd, got {self.moving_average}")
        if self.cardinalities and self.horizon * self.channels * self.known_width > MAX_CORRECTED:
            raise ConfigError(
                f"with known values, horizon x channels x known_width may be {MAX_CORRECTED:,} at "
                f"most, and it is {self.horizon} x {self.channels} x {self.known_width}"
            )
        if self.quantiles != checked_quantiles(self.quantiles):
            raise ConfigError("the quantiles must rise, and hold the median")
        if self.sums and not self.quantiles:
            raise ConfigError("--sums gives quantiles of running totals, so it needs --quantiles")
        if self.sums and self.horizon > MAX_SUMMED:
            raise ConfigError(f"--sums takes a horizon of {MAX_SUMMED:,} at most")
        if self.parameters > MAX_PARAMETERS:
            raise ConfigError(
                f"these sizes need {self.parameters:,} weights; the limit is {MAX_PARAMETERS:,}"
            )

    @property
    def is_seasonal(self) -> bool:
        return self.head == "seasonal"

    @property
    def reads_raw_windows(self) -> bool:
        """Whether the model itself handles absent cells, outliers, units and the floor at zero."""
        return self.is_seasonal and self.head_config.reads_raw_windows

    @property
    def has_mask(self) -> bool:
        return self.body and self.channels > 1

    @property
    def grid(self) -> tuple[float, ...]:
        """The quantiles that the head computes, from which the model's own are interpolated."""
        return GRID if self.is_seasonal else self.quantiles

    @property
    def shown_quantiles(self) -> tuple[float, ...]:
        return self.quantiles if self.shows_quantiles else ()

    @property
    def clipped(self) -> list[bool]:
        """Whether each channel's forecasts and bounds are clipped at zero."""
        chosen = set(self.clipped_channels)
        return [self.non_negative or index in chosen for index in range(self.channels)]

    @property
    def has_layers(self) -> bool:
        """Whether the tokens pass the transformer, or at least its feed-forward blocks."""
        return self.has_mask or (self.body and self.feed_forward)

    @property
    def increments(self) -> int:
        """The quantile head's outputs for each step: one more than the quantiles, for each kind."""
        return (len(self.grid) + 1) * (1 + self.sums) if self.quantiles else 0

    @property
    def arrays(self) -> int:
        """How many series a forecast has for each channel: the point, and each quantile."""
        return 1 + len(self.quantiles) * (1 + self.sums)

    @property
    def bins(self) -> int:
        """The number of frequencies in a window's spectrum."""
        return self.lookback // 2 + 1

    @property
    def parameters(self) -> int:
        """The number of weights in the matrices, which dwarf the biases."""
        per_layer = self.width * (4 * self.width + 2 * self.ff_width)
        encoders = 2 * self.lookback * (self.experts * self.width + self.router_width)
        heads = self.width * self.horizon * (1 if self.is_seasonal else 1 + self.increments)
        body = encoders + self.bins**2 + self.layers * per_layer + heads
        return body * self.body + _SEASONAL_WEIGHTS * self.is_seasonal


class TrainConfig(Struct, frozen=True, kw_only=True):
    """The settings of training, which leave the model's function alone."""

    loss: Annotated[Loss, Flag("mae aims at the median, mse at the mean.")] = "huber"
    learning_rate: Annotated[Rate, Flag("Adam's, at its highest.", "lr")] = 0.02
    schedule: Annotated[Schedule, Flag("How the rate falls.", "lradj")] = "type3"
    batch_size: Annotated[Count, Flag("Windows in a step.")] = 256
    epochs: Annotated[Whole, Flag("The most epochs; 0 trains nothing.", "num_epochs")] = 100
    patience: Annotated[Count, Flag("Stop after this many epochs without progress.")] = 10
    seed: Annotated[Whole, Flag("Of every random draw.")] = 0
    scale: Annotated[bool, Flag("Standardise each channel.", "norm")] = True
    balance_weight: Annotated[Amount, Flag("Of the loss that spreads rows over experts.")] = 1.0
    clip_norm: Annotated[Amount, Flag("Clip gradients to this; 0 is off.")] = 0.0
    warmup_epochs: Annotated[Amount, Flag("The rate rises over this many.")] = 0.0
    average_epochs: Annotated[Amount, Flag("Memory of the average of weights that is kept.")] = 0.0
    anchor: Annotated[Share, Flag("The head's first weights have this share of that mean.")] = 0.0
    mixed_precision: Annotated[bool, Flag("Use bfloat16 on a GPU.")] = False
    weight_decay: Annotated[Amount, Flag("As in AdamW.")] = 0.0
    window_loss: Annotated[bool, Flag("Count each window's error in its own units.")] = False


SETTINGS = flags(ModelConfig) | flags(TrainConfig)
# What each recipe changes. The defaults above are the authors'.
RECIPES: dict[str, dict[str, Any]] = {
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

_ALIASES = {flag.authors: name for name, (_, flag) in SETTINGS.items() if flag.authors}
_ALIASES["enc_in"] = "channels"
# Present in the authors' configs, with no effect on the function.
_INERT = frozenset(
    {"factor", "patch_len", "normalization", "stride", "d_layers", "seg_len", "win_size"}
    | {"period_len", "freq", "dec_in", "c_out", "label_len", "output_attention", "num_workers"}
    | {"parallel_strategy", "use_amp"}
)
_NAMES = (*ModelConfig.__struct_fields__, *TrainConfig.__struct_fields__)
_Config = TypeVar("_Config", ModelConfig, TrainConfig)
Settings = Mapping[str, Any] | PathLike


def spelled(name: str) -> str:
    """Return our name for a setting, with the authors' name beside it."""
    theirs = [alias for alias, ours in _ALIASES.items() if ours == name]
    return f"{name} ({theirs[0]})" if theirs else name


def read_json_object(path: PathLike) -> dict[str, Any]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return msgspec.json.decode(text, type=dict[str, Any])
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {path} as a UTF-8 JSON object: {error}") from error


def read_settings(source: Settings | None) -> dict[str, Any]:
    """Read settings from a mapping or a JSON file, and give them our names."""
    if source is None:
        return {}
    given = dict(source) if isinstance(source, Mapping) else read_json_object(source)
    if "horizon" in given:
        given.pop("pred_len", None)
    settings: dict[str, Any] = {}
    for key, value in given.items():
        if key in _INERT:
            continue
        name = _ALIASES.get(key, key)
        if name not in _NAMES:
            close = difflib.get_close_matches(str(key), [*_NAMES, *_ALIASES], n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(_NAMES)}"
            raise ConfigError(f"unknown setting {key!r}; {hint}")
        value = checked_quantiles(() if value is None else value) if name == "quantiles" else value
        if settings.setdefault(name, value) != value:
            raise ConfigError(f"{spelled(name)} is given twice: {settings[name]!r} and {value!r}")
    return settings


def _convert(settings: Mapping[str, Any], kind: type[_Config]) -> _Config:
    values = {}
    for field in msgspec.structs.fields(kind):
        if field.required and field.name not in settings:
            raise ConfigError(f"{spelled(field.name)} is not set: pass --{field.name}")
        value = settings.get(field.name, field.default)
        value = value.item() if hasattr(value, "item") else value  # a NumPy scalar
        try:
            # Lax, because the authors write CI as 1 and loss as "MAE".
            lowered = value.lower() if isinstance(value, str) else value
            values[field.name] = msgspec.convert(lowered, field.type, strict=False)
        except msgspec.ValidationError as error:
            options = choices(SETTINGS[field.name][0]) if field.name in SETTINGS else ()
            hint = f"; choose from {', '.join(options)}" if options else ""
            raise ConfigError(f"{spelled(field.name)} = {value!r}: {error}{hint}") from error
    return kind(**values)


def resolve(
    settings: Mapping[str, Any], recipe: str = "default"
) -> tuple[ModelConfig, TrainConfig]:
    """Validate `settings`, taking what they leave out from the recipe."""
    if recipe not in RECIPES:
        raise ConfigError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    merged = RECIPES[recipe] | dict(settings)
    return _convert(merged, ModelConfig), _convert(merged, TrainConfig)


def as_settings(*configs: ModelConfig | TrainConfig) -> dict[str, Any]:
    return {k: v for config in configs for k, v in msgspec.structs.asdict(config).items()}

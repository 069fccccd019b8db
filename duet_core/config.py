"""Model and training settings, their limits, and the authors' names for them."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin

import msgspec
from msgspec import Meta, Struct

from duet_core.errors import ConfigError, check_number
from duet_core.files import PathLike

MAX_CHANNELS = 10_000
MAX_STEPS = 16_384
MAX_PARAMETERS = 500_000_000  # 2 GB of float32: what one ONNX file can hold
MAX_QUANTILES, MAX_SUMMED = 31, 2048
MAX_CORRECTED = 2**22  # values that the known values' last layers hold for one window

Steps = Annotated[int, Meta(ge=1, le=MAX_STEPS)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Few = Annotated[int, Meta(ge=1, le=128)]
Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Amount = Annotated[float, Meta(ge=0, le=1e6)]


def listed_quantiles(given: object) -> list[float]:
    """Return distinct quantiles in the order given, from numbers or from text such as 0.1,0.9."""
    advice = "--quantiles takes shares strictly between 0 and 1, such as 0.1,0.5,0.9"
    parts: Any = given.split(",") if isinstance(given, str) else given
    try:
        shares = [
            round(float(one), 6) for one in (parts if isinstance(parts, Iterable) else [parts])
        ]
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

    lookback: Steps
    horizon: Steps
    channels: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]
    width: Width
    ff_width: Width
    layers: Few
    heads: Few
    experts: Few
    top_k: Few
    router_width: Width
    channel_independent: bool
    noisy_gating: bool
    moving_average: Steps
    activation: Literal["gelu", "relu"]
    dropout: Share
    head_dropout: Share
    threshold: Annotated[float, Meta(gt=0, lt=0.99)]
    non_negative: bool = False
    # For each value that is known ahead, how many categories it has; 0 for a number.
    known_levels: tuple[Annotated[int, Meta(ge=0, le=1024)], ...] = ()
    known_width: Annotated[int, Meta(ge=1, le=1024)] = 32
    known_level: bool = True  # whether the covariates' correction reads the window's level
    window_units: bool = (
        False  # each window is read in its own units, and known numbers are bounded
    )
    feed_forward: bool = False  # one channel's token passes the transformer's feed-forward blocks
    quantiles: tuple[float, ...] = ()  # rising, with the median among them
    sums: bool = False  # whether running totals have quantiles too

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.top_k > self.experts:
            raise ConfigError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts})")
        if self.moving_average % 2 == 0:
            raise ConfigError(f"moving_average must be odd, got {self.moving_average}")
        if self.known_levels and self.horizon * self.channels * self.known_width > MAX_CORRECTED:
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
    def needs_format_2(self) -> bool:
        """Whether a release that reads only format 1 would run it wrongly."""
        return self.non_negative or bool(self.known_levels)

    @property
    def has_new_arithmetic(self) -> bool:
        """Whether a release that reads only format 2 would compute another function."""
        is_new = self.window_units or self.feed_forward or not self.known_level
        return is_new or bool(self.quantiles)

    @property
    def has_layers(self) -> bool:
        """Whether the tokens pass the transformer, or at least its feed-forward blocks."""
        return self.channels > 1 or self.feed_forward

    @property
    def gap_rows(self) -> int:
        """The quantile head's outputs for each step: one more than the quantiles, for each kind."""
        return (len(self.quantiles) + 1) * (1 + self.sums) if self.quantiles else 0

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
        heads = self.width * self.horizon * (1 + self.gap_rows)
        return encoders + self.bins**2 + self.layers * per_layer + heads


class TrainConfig(Struct, frozen=True, kw_only=True):
    """The settings of training, which leave the model's function alone."""

    loss: Literal["huber", "mae", "mse"]
    learning_rate: Annotated[float, Meta(gt=0, le=1e6)]
    schedule: Literal["type1", "type3", "constant", "cosine"]
    batch_size: Count
    epochs: Count
    patience: Count
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)]
    scale: bool
    balance_weight: Amount
    clip_norm: Amount  # 0 is off, as for the next two
    warmup_epochs: Amount
    average_epochs: Amount
    tie_tolerance: Share  # how far above the lowest validation loss a later epoch still wins
    mixed_precision: bool
    weight_decay: Amount = 0.0
    window_loss: bool = False  # each window's error counts in units of its own spread
    augment: Share = 0.0  # the share of simulated windows; above 0, real ones are mixed too
    epoch_steps: Annotated[int, Meta(ge=0)] = 0  # 0 is one pass over the windows


AUTHORS_DEFAULTS: dict[str, Any] = {
    "width": 512,
    "ff_width": 2048,
    "layers": 2,
    "heads": 8,
    "experts": 4,
    "top_k": 1,
    "router_width": 256,
    "channel_independent": True,
    "noisy_gating": True,
    "moving_average": 25,
    "activation": "gelu",
    "dropout": 0.2,
    "head_dropout": 0.2,
    "threshold": 0.5,
    "non_negative": False,
    "known_levels": (),
    "known_width": 32,
    "known_level": True,
    "window_units": False,
    "feed_forward": False,
    "quantiles": (),
    "sums": False,
    "loss": "huber",
    "learning_rate": 0.02,
    "schedule": "type3",
    "batch_size": 256,
    "epochs": 100,
    "patience": 10,
    "seed": 0,
    "scale": True,
    "balance_weight": 1.0,
    "clip_norm": 0.0,
    "warmup_epochs": 0.0,
    "average_epochs": 0.0,
    "tie_tolerance": 0.0,
    "mixed_precision": False,
    "weight_decay": 0.0,
    "window_loss": False,
    "augment": 0.0,
    "epoch_steps": 0,
}
RECIPES: dict[str, dict[str, Any]] = {
    "authors": AUTHORS_DEFAULTS,
    "default": AUTHORS_DEFAULTS
    | {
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

_ALIASES = {
    "seq_len": "lookback",
    "pred_len": "horizon",
    "enc_in": "channels",
    "d_model": "width",
    "d_ff": "ff_width",
    "e_layers": "layers",
    "n_heads": "heads",
    "num_experts": "experts",
    "k": "top_k",
    "hidden_size": "router_width",
    "CI": "channel_independent",
    "moving_avg": "moving_average",
    "fc_dropout": "head_dropout",
    "norm": "scale",
    "lr": "learning_rate",
    "lradj": "schedule",
    "num_epochs": "epochs",
}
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
    """Read a file that holds one JSON object."""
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
        if field.name not in settings:
            raise ConfigError(f"{spelled(field.name)} is not set: pass --{field.name}")
        value = settings[field.name]
        value = value.item() if hasattr(value, "item") else value  # a NumPy scalar
        try:
            # Lax, because the authors write CI as 1 and loss as "MAE".
            lowered = value.lower() if isinstance(value, str) else value
            values[field.name] = msgspec.convert(lowered, field.type, strict=False)
        except msgspec.ValidationError as error:
            choices = getattr(field.type, "__args__", ())
            is_choice = get_origin(field.type) is Literal
            hint = f"; choose from {', '.join(choices)}" if is_choice else ""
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
    """Flatten configs into one mapping of settings."""
    return {k: v for config in configs for k, v in msgspec.structs.asdict(config).items()}


def with_threshold(config: ModelConfig, threshold: float) -> ModelConfig:
    """Return the config with another threshold for the channel mask."""
    check_number("the threshold", threshold)
    if not 0 < threshold < 0.99:
        raise ConfigError(f"the threshold must lie strictly between 0 and 0.99, got {threshold}")
    return msgspec.structs.replace(config, threshold=float(threshold))

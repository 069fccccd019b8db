"""The folded model, whole: every weight that a graph reads, with its shape.

Matrices are `[inputs, outputs]`, so every product reads left to right. A weight's name is the one
that it has in ONNX files, from which released models are read back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32
from duet_core.errors import ModelFileError


@dataclass(frozen=True)
class Weight:
    """One float32 array, and its name."""

    name: str
    values: Float32


@dataclass(frozen=True)
class Affine:
    """A dense layer, `rows @ weight + bias`, or a LayerNorm's gain and shift."""

    name: str
    weight: Weight
    bias: Weight | None


@dataclass(frozen=True)
class Attention:
    """Attention over the channels. With one head, the tokens are their own keys and values."""

    query: Affine  # [width, width], already scaled
    key: Affine | None  # [width, width]; with several heads, as is the next
    value: Affine | None  # [width, width]
    row: Affine | None  # [width, 1]; with one head, what is added to a whole row of scores
    out: Affine  # [width, width]
    norm: Affine  # [width]


@dataclass(frozen=True)
class Layer:
    """One layer of the transformer."""

    attention: Attention | None  # one channel has nothing to attend to
    expand: Affine  # [width, ff_width]
    contract: Affine  # [ff_width, width]
    output_norm: Affine  # [width]


@dataclass(frozen=True)
class Units:
    """The floor under a window's variance, as in `duet_core.model.revin.WindowUnits`."""

    zero: Weight  # [channels, 1], as are the next two
    share: Weight
    least: Weight


@dataclass(frozen=True)
class Covariates:
    """The networks around DUET that read the values known ahead. `hidden` is `known_width`."""

    numbers: Affine  # [features, hidden]
    categories: Affine  # [categories + 1, hidden]
    mix: Affine  # [hidden, hidden]
    effect: Affine  # [hidden, 2 * channels]
    of_step: Affine  # [3, hidden]
    of_window: Affine  # [4, hidden]
    of_now: Affine  # [hidden, hidden]
    of_past: Affine  # [hidden, hidden]
    step: Weight  # [hidden, horizon]
    channel: Weight  # [hidden, channels]
    deepen: Affine  # [hidden, hidden]
    correction: Affine  # [hidden, 1 + gap_rows]
    low: Weight | None  # [features]; with window units, the bounds of each scaled number
    high: Weight | None


@dataclass(frozen=True)
class Folded:
    """Every weight of a model, in the order in which a forecast uses them."""

    units: Units | None
    router_hidden: Weight  # [lookback, router_width]
    router_logits: Weight  # [router_width, experts]
    metric: Weight | None  # [bins, bins]; one channel has no mask
    gain: Weight  # [channels, 1], as are RevIN's next two
    shift: Weight
    inverse_gain: Weight  # times `gain_sign`
    experts: Affine  # [lookback, experts * width]
    expert_offsets: Weight  # [2 * experts, width]: each one's bias, then its column sums
    layers: tuple[Layer, ...]
    head: Affine  # [width, horizon], with the last LayerNorm's gain and shift
    quantile_head: Affine | None  # [width, gap_rows * horizon], likewise
    known: Covariates | None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Float32], config: ModelConfig) -> "Folded":
        """Pick the weights out by name, and check each one's shape against `config`."""
        take, width, experts = _Taker(arrays), config.width, config.experts
        several, gaps = config.channels > 1, config.gap_rows * config.horizon
        layers = range(config.layers if config.has_layers else 0)
        return cls(
            units=take.units(config) if config.window_units else None,
            router_hidden=take.weight("router.hidden", config.lookback, config.router_width),
            router_logits=take.weight("router.logits", config.router_width, experts),
            metric=take.weight("mask.metric", config.bins, config.bins) if several else None,
            gain=take.weight("revin.gain", config.channels, 1),
            shift=take.weight("revin.shift", config.channels, 1),
            inverse_gain=take.weight("revin.inverse_gain", config.channels, 1),
            experts=take.affine("experts", config.lookback, experts * width),
            expert_offsets=take.weight("experts.offsets", 2 * experts, width),
            layers=tuple(take.layer(f"layer{n}", config) for n in layers),
            head=take.affine("head", width, config.horizon),
            quantile_head=take.affine("quantile_head", width, gaps) if gaps else None,
            known=take.covariates(config) if config.known_levels else None,
        )

    def arrays(self) -> dict[str, Float32]:
        """Return every weight by name."""
        return {weight.name: weight.values for weight in _weights_in(self)}


def gain_sign(config: ModelConfig) -> int:
    """Return the sign with which a file holds RevIN's inverse gain.

    Release 0.2 builds engines from a file's weights by its own arithmetic. Where that is another
    function, the sign makes its gate fail plainly, even if the two differ only on rare windows.
    """
    return -1 if config.has_new_arithmetic else 1


def _weights_in(part: object) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for inner in part:
            yield from _weights_in(inner)
    elif is_dataclass(part):
        yield from _weights_in(tuple(getattr(part, field.name) for field in fields(part)))


@dataclass(frozen=True)
class _Taker:
    """Builds the parts of `Folded` from arrays by name."""

    arrays: Mapping[str, Float32]

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self.arrays or self.arrays[name].shape != shape:
            raise ModelFileError(f"the weight {name!r} is absent, or its shape is not {shape}")
        return Weight(name, self.arrays[name])

    def affine(self, name: str, *shape: int) -> Affine:
        bias = self.weight(f"{name}.bias", shape[-1]) if f"{name}.bias" in self.arrays else None
        return Affine(name, self.weight(f"{name}.weight", *shape), bias)

    def units(self, config: ModelConfig) -> Units:
        return Units(
            *(self.weight(f"units.{one.name}", config.channels, 1) for one in fields(Units))
        )

    def attention(self, name: str, config: ModelConfig) -> Attention:
        width, one_head = config.width, config.heads == 1
        return Attention(
            query=self.affine(f"{name}.query", width, width),
            key=None if one_head else self.affine(f"{name}.key", width, width),
            value=None if one_head else self.affine(f"{name}.value", width, width),
            row=self.affine(f"{name}.row", width, 1) if one_head else None,
            out=self.affine(f"{name}.out", width, width),
            norm=self.affine(f"{name}.attention_norm", width),
        )

    def layer(self, name: str, config: ModelConfig) -> Layer:
        hidden = len(self.arrays.get(f"{name}.contract.weight", ()))  # which a file may pad
        return Layer(
            attention=self.attention(name, config) if config.channels > 1 else None,
            expand=self.affine(f"{name}.expand", config.width, hidden),
            contract=self.affine(f"{name}.contract", hidden, config.width),
            output_norm=self.affine(f"{name}.output_norm", config.width),
        )

    def covariates(self, config: ModelConfig) -> Covariates:
        levels, hidden = config.known_levels, config.known_width
        return Covariates(
            numbers=self.affine("known.numbers", len(levels), hidden),
            categories=self.affine("known.categories", sum(levels) + 1, hidden),
            mix=self.affine("known.mix", hidden, hidden),
            effect=self.affine("known.effect", hidden, 2 * config.channels),
            of_step=self.affine("known.of_step", 3, hidden),
            of_window=self.affine("known.of_window", 4, hidden),
            of_now=self.affine("known.of_now", hidden, hidden),
            of_past=self.affine("known.of_past", hidden, hidden),
            step=self.weight("known.step", hidden, config.horizon),
            channel=self.weight("known.channel", hidden, config.channels),
            deepen=self.affine("known.deepen", hidden, hidden),
            correction=self.affine("known.correction", hidden, 1 + config.gap_rows),
            low=self.weight("known.low", len(levels)) if config.window_units else None,
            high=self.weight("known.high", len(levels)) if config.window_units else None,
        )

"""The folded model in PyTorch: fixed shapes and no host round trip, so a CUDA graph can hold it."""

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from duet_core.data.tensors import FORECAST
from duet_core.model.constants import (
    DISTANCE_EPSILON,
    GATE_EPSILON,
    MAX_PROBABILITY,
    NORM_EPSILON,
    VARIANCE_EPSILON,
)
from duet_core.model.known import Known
from duet_core.model.mask import gram_distances
from duet_core.model.revin import Moments, centre
from duet_export.formats.metadata import Metadata
from duet_export.graph.folding import half_fourier, rank_matrix, score_lift, split_mean
from duet_export.graph.mask_form import for_target, mask_form
from duet_export.graph.weights import Folded


class FoldedDuet(nn.Module):
    """Takes the signature's raw inputs as keywords, and gives its outputs by name."""

    def __init__(self, weights: Folded, metadata: Metadata) -> None:
        super().__init__()
        self.config = config = metadata.model
        scaler, self.floor = metadata.scaling, metadata.distance_floor or 0.0
        high, low = split_mean(scaler.mean)
        cosine, sine = half_fourier(config.lookback)
        # On a GPU a second kernel costs more than the arithmetic that the symmetry saves.
        half = np.eye(config.lookback, len(cosine))
        fourier = np.hstack([(half + half[::-1]) @ cosine, (half - half[::-1]) @ sine])
        constants = {
            "high": high,
            "low": low,
            "std": scaler.std,
            "fourier": fourier,
            "pairs": rank_matrix(config.experts),
            "order": np.arange(config.experts),
            "far": np.eye(config.channels) * 1e38,
        }
        self.known, arrays = None, weights.arrays()
        if scaler.known is not None:
            constants |= {"known_mean": scaler.known.mean, "known_std": scaler.known.std}
            with torch.random.fork_rng([]):
                self.known = Known(config).requires_grad_(False)
            own = self.known.state_dict()
            self.known.load_state_dict({k: torch.tensor(arrays[f"known.{k}"].T) for k in own})
        self.form = mask_form(for_target(metadata, "onnxruntime"))
        constants |= {"exact.mean": scaler.mean, "exact.std": scaler.std}
        in_float64 = (
            ("fourier", "mask.metric", "exact.mean", "exact.std") if self.form.in_float64 else ()
        )
        for name, value in (arrays | constants).items():
            dtype = torch.float64 if name in in_float64 else torch.float32
            self.register_buffer(name.replace(".", "_"), torch.tensor(value, dtype=dtype))

    def _get(self, name: str) -> Tensor:
        value: Tensor = getattr(self, name.replace(".", "_"))
        return value

    def _dense(self, rows: Tensor, name: str) -> Tensor:
        bias = getattr(self, f"{name}.bias".replace(".", "_"), None)
        return functional.linear(rows, self._get(f"{name}.weight").T, bias)

    def forward(self, history: Tensor, known: Tensor | None = None) -> dict[str, Tensor]:
        config, get = self.config, self._get
        series = ((history - get("high") - get("low")) / get("std")).mT.contiguous()
        gates = self._route(series if config.channel_independent else series.mean(1, keepdim=True))
        mask = None
        if config.channels > 1:
            mask = self._mask(self._scaled_exactly(history) if self.form.in_float64 else series)
        first = history[:, :1]  # counting from it keeps a quiet channel exact
        changes = ((history - first) / get("std")).mT
        if self.known is None or known is None:
            change = self._duet(changes, gates, mask)
        else:
            centred, moments = centre(changes)
            effects = self.known.effects((known - get("known_mean")) / get("known_std"))
            in_window_units = centred / moments.std
            adjusted = self.known.remove(in_window_units, effects)
            window = Moments(moments.mean + series[..., :1], moments.std)
            change = self.known.restore(
                self._duet(adjusted, gates, mask), effects, window, in_window_units, adjusted
            )
            change = change * moments.std + moments.mean
        forecast = change.mT * get("std") + first
        return {FORECAST: forecast.clamp(min=0) if config.non_negative else forecast}

    def _duet(self, series: Tensor, gates: Tensor, mask: Tensor | None) -> Tensor:
        config, get = self.config, self._get
        variance, mean = torch.var_mean(series, -1, correction=0, keepdim=True)
        spread = (variance + VARIANCE_EPSILON).sqrt()
        normalised = (series - mean) * (get("revin.gain") / spread) + get("revin.shift")
        outputs = self._dense(normalised, "experts").unflatten(-1, (config.experts, config.width))
        tokens = ((outputs + get("experts.offsets")[: config.experts]) * gates[..., None]).sum(-2)
        if mask is not None:
            for index in range(config.layers):
                tokens = self._layer(f"layer{index}", tokens, mask)
            tokens = functional.layer_norm(tokens, [config.width], eps=NORM_EPSILON)
        steps = (self._dense(tokens, "head") - get("revin.shift")) * get("revin.inverse_gain")
        return steps * spread + mean

    def _scaled_exactly(self, history: Tensor) -> Tensor:
        return ((history.double() - self._get("exact.mean")) / self._get("exact.std")).mT

    def _route(self, rows: Tensor) -> Tensor:
        logits = (rows @ self._get("router.hidden")).relu() @ self._get("router.logits")
        later_wins = (logits @ self._get("pairs") > 0).float()
        rank = self._get("order") - later_wins @ self._get("pairs").T
        kept = logits.softmax(-1) * (rank < self.config.top_k)
        return kept / (kept.sum(-1, keepdim=True) + GATE_EPSILON)

    def _mask(self, series: Tensor) -> Tensor:
        config = self.config
        real, imaginary = (series @ self._get("fourier")).chunk(2, -1)
        projected = torch.hypot(real, imaginary) @ self._get("mask.metric")
        if self.form.by_differences:
            distances = (projected[:, :, None] - projected[:, None]).square().sum(-1)
        else:
            distances = gram_distances(projected)
        nearest = (distances + self._get("far")).amin(-1, keepdim=True)
        reach = MAX_PROBABILITY / config.threshold
        epsilon = DISTANCE_EPSILON + self.floor * projected.square().sum(-1, keepdim=True)
        return distances - reach * nearest < (reach - 1) * epsilon

    def _layer(self, name: str, tokens: Tensor, mask: Tensor) -> Tensor:
        config = self.config

        def norm(total: Tensor, which: str) -> Tensor:
            weight, bias = (self._get(f"{name}.{which}.{part}") for part in ("weight", "bias"))
            return functional.layer_norm(total, [config.width], weight, bias, NORM_EPSILON)

        if config.heads == 1:
            lift, query = (self._dense(tokens, f"{name}.{part}") for part in ("row", "query"))
            mixed = (torch.baddbmm(lift, query, tokens.mT) * mask).softmax(-1) @ tokens
        else:
            query, key, value = (
                rearrange(
                    self._dense(tokens, f"{name}.{part}"), "b n (h d) -> b h n d", h=config.heads
                )
                for part in ("query", "key", "value")
            )
            weights = ((query @ key.mT + score_lift(config)) * mask[:, None]).softmax(-1)
            mixed = rearrange(weights @ value, "b h n d -> b n (h d)")
        tokens = norm(tokens + self._dense(mixed, f"{name}.out"), "attention_norm")
        activation = functional.relu if config.activation == "relu" else functional.gelu
        hidden = activation(self._dense(tokens, f"{name}.expand"))
        return norm(tokens + self._dense(hidden, f"{name}.contract"), "output_norm")

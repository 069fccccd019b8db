"""The optimiser's side of pretraining: a store of recent examples, and one step on a batch."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from duet_core.data.bands import normal_scores
from duet_core.head_config import PRETRAINED
from duet_core.model.seasonal import SeasonalHead
from pretraining.examples import Examples
from pretraining.loss import Loss
from pretraining.muon import Muon

# Adam moves the biases and the layers named here, at this share of the rate. Muon moves the rest.
_ADAMS_SHARE_OF_RATE = 0.4
_ADAMS_LAYERS = ("weigh", "spread", "carry", "about")
# Only Muon's matrices decay.
_WEIGHT_DECAY = 0.03
# The gradient's norm is clipped at this, so that one wild batch does no harm.
_MOST_GRADIENT = 1.0
# A step runs so often before it is captured as a CUDA graph, which fills the optimisers' state.
_STEPS_BEFORE_CAPTURE = 3


def untrained() -> SeasonalHead:
    """Return a head that forecasts the newest level plus the usual profile, with normal bands."""
    grid = PRETRAINED.grid
    head = SeasonalHead(PRETRAINED, increments=2 * (len(grid) + 1))
    # The median lies one such increment above the mean, and another below it.
    of_median = 0.2
    increments = np.diff(normal_scores(grid))
    increments = np.append(np.insert(increments, grid.index(0.5), of_median), of_median)
    with torch.no_grad():
        # Small last layers leave the start to the biases.
        for layer in (head.weigh, head.spread, head.carry, head.settle, *head.down):
            layer.get_parameter("weight").mul_(0.05)
        head.weigh.bias.zero_()
        head.weigh.bias[0] = 0.7  # The first expert is the phase's usual value.
        head.steer.bias[: PRETRAINED.step_width] = 1  # These are the gains of a step's state.
        head.spread.bias.copy_(torch.tensor(np.log(np.tile(increments, 2))))
    return head


class Store:
    """The newest examples. Features cost more than learning does, so each is drawn many times."""

    def __init__(self, like: Examples, windows: int) -> None:
        self._examples: Examples = tree_map(
            lambda column: column.new_zeros(windows, *column.shape[1:]), like
        )
        self._windows = windows
        self._added = 0
        # The number of examples is a tensor, so that a captured step sees it grow.
        self._held = like.outcomes.new_zeros(())

    def add(self, examples: Examples) -> None:
        """Put these in the place of the oldest."""
        count = len(examples.outcomes)
        places = (self._added + torch.arange(count, device=self._held.device)) % self._windows
        for stored, new in zip(tree_leaves(self._examples), tree_leaves(examples), strict=True):
            stored[places] = new
        self._added += count
        self._held.fill_(min(self._added, self._windows))

    def draw(self, windows: int, steps: int) -> Examples:
        """Return so many windows, with so many of the steps that each has kept."""
        device = self._held.device
        # The last place is left out, since rounding could otherwise give one beyond it.
        chosen = (torch.rand(windows, device=device) * (self._held - 1)).long()
        kept = torch.randint(self._examples.outcomes.shape[1], (windows, steps), device=device)
        stored = self._examples
        features = stored.features
        cells = (chosen[:, None], kept)
        return Examples(
            features=features._replace(
                level=features.level[chosen],
                unit=features.unit[chosen],
                statistics=features.statistics[chosen],
                window_experts=features.window_experts[chosen],
                about_window=features.about_window[chosen],
                step_experts=features.step_experts[cells],
                about_steps=features.about_steps[cells],
            ),
            outcomes=stored.outcomes[cells],
            total_errors=stored.total_errors[cells],
            is_at_floor=stored.is_at_floor[cells],
            naive_error=stored.naive_error[chosen],
            share_of_zeros=stored.share_of_zeros[chosen],
            is_usable=stored.is_usable[chosen],
        )


class Learner:
    """Takes steps on batches from a store. On a GPU, a step is one CUDA graph."""

    def __init__(self, head: SeasonalHead, store: Store, windows: int, steps: int) -> None:
        """A batch has so many `windows`, with so many `steps` of each."""
        self._head = head
        self._store = store
        self._batch = (windows, steps)
        device = head.read.weight.device
        self._loss = Loss().to(device)
        self.score_sum = torch.zeros((), device=device)

        for_muon = []
        for_adam = []
        for name, weight in head.named_parameters():
            is_hidden = weight.ndim == 2 and not name.startswith(_ADAMS_LAYERS)
            if is_hidden:
                for_muon.append(weight)
            else:
                for_adam.append(weight)
        # The rates are tensors, so that a captured step sees them change.
        self._muon_rate = torch.zeros((), device=device)
        self._adam_rate = torch.zeros((), device=device)
        self._is_on_gpu = device.type == "cuda"
        self._muon = Muon(for_muon, self._muon_rate, _WEIGHT_DECAY)
        self._adam = torch.optim.Adam(
            for_adam, self._adam_rate, betas=(0.9, 0.99), fused=True, capturable=self._is_on_gpu
        )
        self._graph = self._captured() if self._is_on_gpu else None

    def step(self, rate: float) -> None:
        """Learn from one batch at this rate, and add its score to `score_sum`."""
        self._muon_rate.fill_(rate)
        self._adam_rate.fill_(_ADAMS_SHARE_OF_RATE * rate)
        if self._graph is None:
            self._step()
        else:
            self._graph.replay()

    def _step(self) -> None:
        self._head.zero_grad()
        loss, score = self._loss(self._head, self._store.draw(*self._batch))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._head.parameters(), _MOST_GRADIENT)
        self._muon.step()
        self._adam.step()
        self.score_sum += score

    def _captured(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_STEPS_BEFORE_CAPTURE):
                self._step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._step()
        self.score_sum.zero_()
        return graph

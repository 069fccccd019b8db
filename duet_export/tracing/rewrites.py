"""The three rewrites that make a module traceable, deterministic and fit for TensorRT.

Calls of PyTorch's functions are replaced through a `TorchFunctionMode`. It holds for one thread,
and sees a function under whatever name a module imported it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]

# NumPy's transforms take the same arguments as PyTorch's, and give the matrices in float64.
FOURIER_TRANSFORMS: dict[Function, Function] = {
    torch.fft.rfft: np.fft.rfft,
    torch.fft.irfft: np.fft.irfft,
    torch.fft.fft: np.fft.fft,
    torch.fft.ifft: np.fft.ifft,
}


class Interceptor(TorchFunctionMode):
    """Sees each call of a PyTorch function within a `with` block."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.intercept(func, args, kwargs or {})

    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        """Return the result of one call."""
        raise NotImplementedError


def likeliest_outcome(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1
) -> Tensor:
    """Return what `gumbel_softmax` gives with no noise: the likeliest class, or its soft form."""
    if not hard:
        return torch.softmax(logits / tau, dim)
    return one_hot(logits.argmax(dim, keepdim=True), logits, dim)


def one_hot(chosen: Tensor, like: Tensor, dim: int) -> Tensor:
    """Return a tensor like `like`, with a 1 at the `chosen` places along `dim`."""
    shape = [1] * like.ndim
    shape[dim] = -1
    classes = torch.arange(like.shape[dim]).reshape(shape)
    return (classes == chosen).to(like.dtype)


def fourier_by_product(
    transform: Function,
    input: Tensor,  # A caller may use PyTorch's names as keywords.
    n: int | None = None,
    dim: int = -1,
    norm: str | None = None,
) -> Tensor:
    """Compute one of NumPy's transforms of a tensor, as a product with one real matrix."""
    values = input.movedim(dim, -1)
    # The transform is linear, so its matrix is the transform of each input's unit vector.
    units = np.eye(int(values.shape[-1]))
    if values.is_complex():
        units = np.stack([units, 1j * units], axis=1).reshape(-1, len(units))
        values = torch.view_as_real(values.resolve_conj()).flatten(-2)
    matrix = transform(units, n=n, norm=norm)
    if np.isrealobj(matrix):
        return (values @ torch.tensor(matrix, dtype=values.dtype)).movedim(-1, dim)
    interleaved = np.stack([matrix.real, matrix.imag], axis=-1).reshape(len(matrix), -1)
    parts = values @ torch.tensor(interleaved, dtype=values.dtype)
    return torch.view_as_complex(parts.unflatten(-1, (-1, 2))).movedim(-1, dim)


class _Rewriting(Interceptor):
    def intercept(self, function: Function, arguments: Any, keywords: Any) -> Any:
        if function is functional.gumbel_softmax:
            return likeliest_outcome(*arguments, **keywords)
        if function in FOURIER_TRANSFORMS:
            return fourier_by_product(FOURIER_TRANSFORMS[function], *arguments, **keywords)
        return function(*arguments, **keywords)


class _DenseDispatcher:
    """The methods that stand in for a sparse dispatcher's. Every expert reads every row."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = [*arguments, *keywords.values()]
        (gates,) = (value for value in given if isinstance(value, Tensor) and value.ndim == 2)
        self.gate_of_expert: Sequence[Tensor] = gates.split(1, dim=1)  # Each is [rows, 1].

    def dispatch(self, rows: Tensor) -> list[Tensor]:
        return [rows] * len(self.gate_of_expert)

    def expert_to_gates(self) -> Sequence[Tensor]:
        return self.gate_of_expert

    def combine(self, outputs: Sequence[Tensor], multiply_by_gates: bool = True) -> Tensor:
        terms = []
        for output, gates in zip(outputs, self.gate_of_expert, strict=True):
            gate = gates.reshape(-1, *[1] * (output.ndim - 1))
            weighted = output * gate if multiply_by_gates else output
            # A product alone would let in a NaN from an expert that was not chosen.
            terms.append(torch.where(gate != 0, weighted, 0))
        return sum(terms[1:], terms[0])

    def combine_logarithms(
        self, outputs: Sequence[Tensor], multiply_by_gates: bool = True
    ) -> Tensor:
        """Combine as the first published dispatcher does, whose experts give logarithms."""
        exponentials = [output.exp() for output in outputs]
        total = _DenseDispatcher.combine(self, exponentials, multiply_by_gates)
        return torch.where(total == 0, np.finfo(float).eps, total).log()


@dataclass(frozen=True)
class Rewrites:
    """What a module does that is rewritten."""

    samples: bool = False
    transforms: tuple[str, ...] = ()  # These are names in `torch.fft`.
    dispatchers: tuple[type, ...] = ()
    combines_logarithms: bool = False

    def described(self) -> list[str]:
        """Say what each rewrite does, for the report and the file's metadata."""
        lines = []
        if self.samples:
            lines.append("gumbel_softmax gives its likeliest outcome")
        for dispatcher in self.dispatchers:
            how = ", combined in logarithms" if self.combines_logarithms else ""
            lines.append(f"{dispatcher.__name__} runs dense masked experts{how}")
        lines += [f"torch.fft.{name} is a matrix product" for name in self.transforms]
        return lines

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make the rewrites within a `with` block, and undo them however it ends."""
        dense = _DenseDispatcher
        methods: dict[str, Function] = {
            "__init__": dense.__init__,
            "dispatch": dense.dispatch,
            "expert_to_gates": dense.expert_to_gates,
            "combine": dense.combine_logarithms if self.combines_logarithms else dense.combine,
        }
        with ExitStack() as stack:
            # The module's code names the class itself, so only the class's methods can be changed.
            for dispatcher in self.dispatchers:
                for name, method in methods.items():
                    stack.enter_context(patch.object(dispatcher, name, method, create=True))
            stack.enter_context(_Rewriting())
            yield

"""Linear and dropout layers that train faster on a CPU. With `reference` they are PyTorch's own."""

import numpy as np
import torch
from torch import Tensor, nn

_LARGE_PRODUCT = 2**25  # multiply-adds


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a dense layer with whichever kernel is faster at this size."""
    is_small = rows.numel() * len(weight) < _LARGE_PRODUCT
    if is_small or not rows.is_cpu or rows.dtype != torch.float32:
        return nn.functional.linear(rows, weight, bias)
    # As a convolution the product goes to oneDNN, which uses AVX-512 on AMD too. MKL does not.
    image = rows.reshape(1, 1, -1, rows.shape[-1]).permute(0, 3, 1, 2)
    product = nn.functional.conv2d(image, weight[:, :, None, None], bias)
    return product.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


class Linear(nn.Linear):
    """A dense layer that trains faster on large batches."""

    def __init__(self, inputs: int, outputs: int, reference: bool) -> None:
        super().__init__(inputs, outputs)
        self.reference = reference

    def forward(self, input: Tensor) -> Tensor:
        if self.reference or not self.training:
            return super().forward(input)
        return linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """Dropout with a faster random generator on the CPU."""

    def __init__(self, rate: float, reference: bool) -> None:
        super().__init__(rate)
        self.reference = reference

    def forward(self, input: Tensor) -> Tensor:
        """Drop values at random while training."""
        if self.reference or not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        # PyTorch's CPU generator is slow, so it only seeds NumPy's. Each 64-bit draw then decides
        # four values.
        words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((input.numel() + 3) // 4)
        draws = words.view(np.uint16)[: input.numel()].reshape(input.shape)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        keep = (draws >= dropped) * np.float32(2**16 / (2**16 - dropped))
        return input * torch.from_numpy(keep).to(input.dtype)

"""Splitting the time axis into training, validation and test parts."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

from msgspec import Struct

from duet_core.errors import ConfigError, check_number

Part = Literal["train", "validation", "test", "all"]
Shares = str | Sequence[float]


class Split(Struct, frozen=True):
    """The first `rows` time steps (None: all of them), cut in three `shares`."""

    shares: tuple[float, float, float] = (0.7, 0.1, 0.2)
    rows: int | None = None

    def __post_init__(self) -> None:
        if not all(0 <= share <= 1 for share in self.shares) or sum(self._exact()) != 1:
            raise ConfigError(
                "--split needs three shares that add up to 1, such as 0.7,0.1,0.2; got "
                + ",".join(f"{share:g}" for share in self.shares)
            )
        check_number("--rows", self.rows, "a whole number", whole=True)
        if self.rows is not None and self.rows < 1:
            raise ConfigError(f"--rows must be at least 1, got {self.rows}")

    def _exact(self) -> list[Fraction]:
        return [Fraction(share).limit_denominator(10**6) for share in self.shares]

    def changed(self, shares: Shares | None, rows: int | None) -> "Split":
        """This split with whatever the user gave in place of its own values."""
        if shares is None:
            return Split(self.shares, self.rows if rows is None else rows)
        try:
            parts = shares.split(",") if isinstance(shares, str) else shares
            train, validation, test = (float(Fraction(share)) for share in parts)
        except (ValueError, TypeError, ArithmeticError) as error:
            raise ConfigError(
                f"--split needs three numbers, such as 0.7,0.1,0.2; got {shares!r}"
            ) from error
        return Split((train, validation, test), self.rows if rows is None else rows)

    def bounds(self, steps: int, part: Part) -> tuple[int, int]:
        """The half-open range of time steps in `part`, rounded as in the paper's protocol."""
        if part == "all":
            return 0, steps
        used = min(steps, self.rows or steps)
        train, validation, _ = self._exact()
        test_start = int((train + validation) * used)
        train_end = int(test_start * train / (train + validation)) if train else 0
        edges, index = (0, train_end, test_start, used), ("train", "validation", "test").index(part)
        return edges[index], edges[index + 1]

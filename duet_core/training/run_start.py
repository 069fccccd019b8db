"""What a run began with, which its checkpoint keeps so that the run can be resumed and refitted."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from torch import Tensor

from duet_core.config import Settings, checked_settings
from duet_core.data.known import Feature


@dataclass(frozen=True, kw_only=True)
class RunStart:
    """The request, the rows and the weights that a run began with."""

    checksum: int  # It covers the rows of the training and the validation windows.
    settings: Settings = field(default_factory=Settings)  # These are the ones that were given.
    recipe: str = "default"
    refit: bool = False
    teacher: str | None = None  # It is empty for an object, which cannot be kept.
    known_for_refit: tuple[Feature, ...] | None = None  # These have the categories that come late.
    weights: dict[str, Tensor] | None = None  # They are those of the model that was fine-tuned.

    def stored(self) -> dict[str, Any]:
        """Return it as plain data and tensors, which load without running any code."""
        stored = {
            "data": self.checksum,
            "settings": msgspec.to_builtins(self.settings),
            "options": {"recipe": self.recipe, "refit": self.refit, "teacher": self.teacher},
            "weights": self.weights,
        }
        if self.known_for_refit:
            stored["known"] = msgspec.json.encode(self.known_for_refit).decode()
        return stored

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "RunStart":
        """Read what `stored` returned. Only the checksum must be there."""
        known = stored.get("known")
        return cls(
            checksum=stored["data"],
            settings=checked_settings(stored.get("settings", {})),
            known_for_refit=msgspec.json.decode(known, type=tuple[Feature, ...]) if known else None,
            weights=stored.get("weights"),
            **stored.get("options", {}),
        )

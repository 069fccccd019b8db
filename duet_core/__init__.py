"""DUET itself: tables, the model, training and checkpoints. Only `__all__` is public."""

import logging
from typing import TYPE_CHECKING

from duet_core.imports import lazy_attributes

if TYPE_CHECKING:
    from duet_core.authors import import_checkpoint
    from duet_core.checkpoint import Checkpoint
    from duet_core.data.options import TableOptions
    from duet_core.training import train

__version__ = "0.1.0"
__all__ = ["Checkpoint", "TableOptions", "import_checkpoint", "train"]

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Checkpoint": "duet_core.checkpoint",
            "TableOptions": "duet_core.data.options",
            "import_checkpoint": "duet_core.authors",
            "train": "duet_core.training",
        },
    )

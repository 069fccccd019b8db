"""DUET itself: tables, the model, training and checkpoints. Only `__all__` is public."""

from typing import TYPE_CHECKING

from duet_core.extras import lazy_attributes
from duet_core.version import __version__ as __version__

# Editors and type checkers read these imports, which repeat the table below.
if TYPE_CHECKING:
    from duet_core.data.arrays import Forecast as Forecast
    from duet_core.scoring.predictor import Predictor as Predictor
    from duet_core.table_options import TableOptions as TableOptions
    from duet_core.training.authors import import_checkpoint as import_checkpoint
    from duet_core.training.checkpoint import Checkpoint as Checkpoint
    from duet_core.training.train import train as train
    from duet_core.tuning.run import tune as tune

# Each name is imported on its first use, so that a program pays only for what it calls.
_MODULE_OF_NAME = {
    "Checkpoint": "duet_core.training.checkpoint",
    "Forecast": "duet_core.data.arrays",
    "Predictor": "duet_core.scoring.predictor",
    "TableOptions": "duet_core.table_options",
    "import_checkpoint": "duet_core.training.authors",
    "train": "duet_core.training.train",
    "tune": "duet_core.tuning.run",
}

# A type checker that saw `__getattr__` would accept any name, even a mistyped one.
if not TYPE_CHECKING:
    __all__ = list(_MODULE_OF_NAME)
    __getattr__ = lazy_attributes(__name__, _MODULE_OF_NAME)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

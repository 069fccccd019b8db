"""The small model that `doctor` exports. It ships with the package, so it needs no data.

Its file holds the weights, and a self-test that PyTorch computed in float64. A machine without
PyTorch can therefore be checked against PyTorch. `scripts/write_doctor_model.py` writes the file.
"""

from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duet_core.config import TrainConfig
from duet_core.preparation.array_model import ArrayModel, ArrayWeights
from duet_export.formats.metadata import Metadata

_FILE_NAME = "doctor_model.npz"

# Every other array in the file is a weight, under its name in PyTorch's state dict.
_METADATA_KEY = "metadata"


class DoctorModel(NamedTuple):
    """A model, and the metadata of its fp32 export."""

    model: ArrayModel
    metadata: Metadata


def load_doctor_model() -> DoctorModel:
    """Read the model that ships with the package."""
    with resources.files(__package__).joinpath(_FILE_NAME).open("rb") as file:
        weights = dict(np.load(file))
    metadata = Metadata.from_json(weights.pop(_METADATA_KEY).tobytes(), _FILE_NAME)
    model = ArrayModel(
        config=metadata.model,
        training=TrainConfig(),
        schema=metadata.table,
        scaler=metadata.scaling,
        weights=weights,
        calibration=metadata.calibration,
    )
    return DoctorModel(model, metadata)


def save_doctor_model(weights: ArrayWeights, metadata: Metadata) -> Path:
    """Replace the model in this checkout, and return its path."""
    path = Path(__file__).with_name(_FILE_NAME)
    json = np.frombuffer(metadata.to_file(), np.uint8)
    np.savez_compressed(path, allow_pickle=False, **{_METADATA_KEY: json}, **weights)
    return path

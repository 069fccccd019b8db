"""The metadata that a model's file carries, apart from its self-test. It needs no PyTorch."""

from duet_core.model.constants import DISTANCE_FLOOR
from duet_core.version import __version__
from duet_export.formats.metadata import Metadata, ScalerValues
from duet_export.formats.self_test import SelfTest
from duet_export.graph.folding import Model


def metadata_for(model: Model, self_test: SelfTest | None = None) -> Metadata:
    """Return the metadata of a model's fp32 file. Only PyTorch can make its `self_test`."""
    return Metadata(
        written_by=__version__,
        model=model.config,
        table=model.schema,
        scaler=ScalerValues(model.scaler.mean.tolist(), model.scaler.std.tolist()),
        distance_floor=DISTANCE_FLOOR,
        intervals=model.intervals,
        calibration=model.calibration,
        origin=model.origin,
        reasons=dict(model.reasons),
        self_test=self_test,
    )

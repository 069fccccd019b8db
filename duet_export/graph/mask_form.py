"""The forms in which a graph computes the channel mask, and the choice among them."""

from enum import Enum, auto

from msgspec.structs import replace

from duet_core.model.constants import DISTANCE_FLOOR
from duet_export.formats.metadata import Metadata, Target
from duet_export.graph.weights import largest_tensor

_DIRECT_CHANNELS = 12  # up to here, differences cost less than a product
_SPLIT_CHANNELS = 64  # beyond this, TensorRT's tensor of differences grows too large
# With more channels, over 2% of windows hold a pair within float32's rounding of the threshold.
_FLOAT32_CHANNELS = 400
_LARGEST_TENSOR = 2**28  # float32 values: 1 GiB


class MaskForm(Enum):
    """How the distances between the channels' spectra are computed."""

    PAIRS = auto()  # each pair's difference once, by products, which ONNX Runtime is fast at
    DIFFERENCES = auto()  # all differences, which TensorRT fuses into one kernel
    GRAM = auto()  # float32 spectra, and their Gram matrix in float64
    FLOAT64_DIFFERENCES = auto()  # everything in float64, as is the next
    FLOAT64_GRAM = auto()
    SPLIT = auto()  # pairs of float32, for TensorRT, which has no float64

    @property
    def in_float64(self) -> bool:
        """Whether the spectra are float64 too."""
        return self in (MaskForm.FLOAT64_DIFFERENCES, MaskForm.FLOAT64_GRAM)

    @property
    def by_differences(self) -> bool:
        """Whether it holds the difference of every pair of spectra."""
        return self in (MaskForm.PAIRS, MaskForm.DIFFERENCES, MaskForm.FLOAT64_DIFFERENCES)


def mask_form(metadata: Metadata) -> MaskForm:
    channels, recorded = metadata.model.channels, metadata.distances
    few = channels <= _DIRECT_CHANNELS
    if metadata.split_distances:
        return MaskForm.SPLIT
    if recorded == "float64" or (recorded == "gram" and channels > _FLOAT32_CHANNELS):
        return MaskForm.FLOAT64_DIFFERENCES if few else MaskForm.FLOAT64_GRAM
    if few and metadata.target == "onnxruntime":
        return MaskForm.PAIRS
    return MaskForm.DIFFERENCES if few or recorded == "direct" else MaskForm.GRAM


def for_target(metadata: Metadata, target: Target, finer: bool = False) -> Metadata:
    """Record the target in `metadata`, with the keys from which `mask_form` follows.

    `finer` asks for more precision than float32 has, for channels that are nearly alike.
    """
    channels, metadata = metadata.model.channels, replace(metadata, distance_floor=DISTANCE_FLOOR)
    if target == "tensorrt":  # which computes float64 in float32 without a word
        finer = finer or metadata.distances == "float64" or metadata.split_distances
        split = finer or channels > _SPLIT_CHANNELS
        return replace(metadata, target=target, distances="direct", split_distances=split)
    distances = "float64" if finer else "direct" if channels <= _DIRECT_CHANNELS else "gram"
    return replace(metadata, target=target, distances=distances, split_distances=False)


def default_max_batch(metadata: Metadata) -> int:
    """The largest power of two, up to 64, whose biggest tensor stays under 1 GiB."""
    a_pair = metadata.model.bins * mask_form(metadata).by_differences
    fitting = min(max(_LARGEST_TENSOR // largest_tensor(metadata.model, a_pair), 1), 64)
    return 1 << (fitting.bit_length() - 1)

"""The forms in which a graph computes the channel mask, and the choice among them."""

from enum import Enum, auto

from msgspec.structs import replace

from duet_core.model.constants import DISTANCE_FLOOR
from duet_export.formats.metadata import Distances, Metadata, Target
from duet_export.graph.weights import largest_tensor

# Up to this many channels, the differences cost less than a Gram product.
_FEW_CHANNELS = 12

# Beyond this many channels, TensorRT's tensor of all differences grows too large.
_MOST_CHANNELS_BY_DIFFERENCES = 64

# With more channels, over 2% of windows hold a pair within float32's rounding of the threshold.
_MOST_CHANNELS_IN_FLOAT32 = 400

# By default, a GPU's batch is as large as keeps each tensor under 1 GiB of float32.
_MOST_VALUES_IN_A_TENSOR = 2**28
_LARGEST_DEFAULT_BATCH = 64


class MaskForm(Enum):
    """How the distances between the channels' spectra are computed."""

    PAIRS = auto()  # Products give each pair's difference once, which is fast in ONNX Runtime.
    DIFFERENCES = auto()  # It takes all differences, which TensorRT fuses into one kernel.
    GRAM = auto()  # The spectra are float32, and their Gram matrix is float64.
    FLOAT64_DIFFERENCES = auto()
    FLOAT64_GRAM = auto()
    SPLIT = auto()  # Each number is two float32 parts, for TensorRT, which has no float64.

    @property
    def in_float64(self) -> bool:
        """Whether the spectra are float64 too."""
        return self in (MaskForm.FLOAT64_DIFFERENCES, MaskForm.FLOAT64_GRAM)

    @property
    def by_differences(self) -> bool:
        """Whether it holds the difference of every pair of spectra."""
        return self in (MaskForm.PAIRS, MaskForm.DIFFERENCES, MaskForm.FLOAT64_DIFFERENCES)


def mask_form(metadata: Metadata) -> MaskForm:
    """Return the form that follows from what a file's metadata records."""
    if metadata.split_distances:
        return MaskForm.SPLIT
    channels = metadata.model.channels
    has_few_channels = channels <= _FEW_CHANNELS
    is_too_wide = metadata.distances == "gram" and channels > _MOST_CHANNELS_IN_FLOAT32
    if metadata.distances == "float64" or is_too_wide:
        return MaskForm.FLOAT64_DIFFERENCES if has_few_channels else MaskForm.FLOAT64_GRAM
    if has_few_channels and metadata.target == "onnxruntime":
        return MaskForm.PAIRS
    if has_few_channels or metadata.distances == "direct":
        return MaskForm.DIFFERENCES
    return MaskForm.GRAM


def for_target(metadata: Metadata, target: Target, finer: bool = False) -> Metadata:
    """Record the target in `metadata`, with the keys from which `mask_form` follows.

    `finer` asks for more precision than float32 has, for channels that are nearly alike.
    """
    channels = metadata.model.channels
    distances: Distances = "direct"
    is_split = False
    if target == "tensorrt":  # It computes float64 in float32 without a word.
        was_finer = metadata.distances == "float64" or metadata.split_distances
        is_split = finer or was_finer or channels > _MOST_CHANNELS_BY_DIFFERENCES
    elif finer:
        distances = "float64"
    elif channels > _FEW_CHANNELS:
        distances = "gram"
    return replace(
        metadata,
        target=target,
        distances=distances,
        split_distances=is_split,
        distance_floor=DISTANCE_FLOOR,
        in_float64=False,
    )


def default_max_batch(metadata: Metadata) -> int:
    """Return the largest power of two, up to 64, whose biggest tensor stays under 1 GiB."""
    if metadata.model.traced:
        return _LARGEST_DEFAULT_BATCH  # The sizes of a module's inner tensors are not known.
    values_per_pair = metadata.model.bins if mask_form(metadata).by_differences else 0
    fitting = _MOST_VALUES_IN_A_TENSOR // largest_tensor(metadata.model, values_per_pair)
    batch = min(max(fitting, 1), _LARGEST_DEFAULT_BATCH)
    return 1 << (batch.bit_length() - 1)

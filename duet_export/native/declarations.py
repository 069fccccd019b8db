"""What the blocks of a model declare for the C compiler: macros, tables, buffers and weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from duet_core.data.arrays import Floats
from duet_core.head_config import WindowConfig
from duet_export.formats.metadata import Metadata
from duet_export.graph.weights import Entry, Weights, bias_of, weight_table
from duet_export.native.blob import STRIP_BYTES, Blob, DenseLayer, padded
from duet_export.native.spelling import braced, number

ElementType = Literal["float", "double", "bool"]
_BYTES_OF_TYPE: dict[ElementType, int] = {"float": 4, "double": 8, "bool": 1}

# About this many series share each pass over the weights. More would no longer fit in the cache.
_SERIES_TOGETHER = 24


class Declarations:
    """Collects the lines of C that differ from model to model.

    Each block reads the model from here, and adds what it needs. Every weight of `weight_table`
    becomes a member of `WEIGHTS` by itself, unless a block stores it in another form.
    """

    def __init__(
        self, weights: Weights, metadata: Metadata, rounded: Mapping[str, DenseLayer]
    ) -> None:
        """`rounded` holds the layers that are fp16 or int8, by the names of their weights."""
        self.weights = weights
        self.metadata = metadata
        self.config = metadata.model
        self.rounded = rounded
        self.most_windows = max(_SERIES_TOGETHER // self.config.channels, 1)
        self.most_series = self.most_windows * self.config.channels

        self.blob = Blob()
        self.sizes: list[str] = []  # The kernel is compiled with these macros and small tables.
        self.buffers: list[str] = []  # These are the members of `Scratch`.
        self.weight_members: list[str] = []  # These are the members of `Weights`.
        self.weight_values: list[str] = []  # These initialise them.
        self.definitions: list[str] = []  # Only the code around the kernel sees these.
        # The caller's memory may have any alignment, so there is room to move up to a boundary.
        self.scratch_bytes = STRIP_BYTES
        self._replaced: set[str] = set()

    @property
    def window_config(self) -> WindowConfig:
        """How the model reads a raw window. Only the blocks of such a model may ask."""
        window = self.config.head_config.window
        assert window is not None
        return window

    def macro(self, name: str, value: float, meaning: str = "") -> None:
        """Define a flag, an int or a float."""
        self.sizes.append(_commented(f"#define {name} {number(value)}", meaning))

    def double_macro(self, name: str, value: float) -> None:
        """Define a double."""
        self.sizes.append(f"#define {name} {float(value)!r}")

    def table(self, kind: str, name: str, items: Iterable[object], meaning: str) -> None:
        """Define a small array whose values the compiler sees, and can fold into the kernel."""
        self.sizes.append(_array(f"{kind} {name}[]", items, meaning))

    def outer_table(self, declaration: str, items: Iterable[object], meaning: str) -> None:
        """Define an array that the kernel does not read, such as `int DAYS[]`."""
        self.definitions.append(_array(declaration, items, meaning))

    def buffer(
        self, name: str, shape: Sequence[int], meaning: str, kind: ElementType = "float"
    ) -> None:
        """Add an array to the working memory. It starts with arbitrary content."""
        axes = "".join(f"[{length}]" for length in shape)
        self.buffers.append(
            _commented(f"    _Alignas({STRIP_BYTES}) {kind} {name}{axes};", meaning)
        )
        size = _BYTES_OF_TYPE[kind] * math.prod(shape)
        self.scratch_bytes += math.ceil(size / STRIP_BYTES) * STRIP_BYTES

    def floats(self, name: str, values: ArrayLike, meaning: str) -> None:
        """Add an array of floats to `WEIGHTS`."""
        self._member("const float *", name, self.blob.floats(values), meaning)

    def padded_matrix(self, name: str, matrix: Floats, meaning: str) -> None:
        """Add a matrix of floats to `WEIGHTS`, with each row padded to whole strips."""
        self._member("const float *", name, self.blob.rows(matrix), meaning)

    def doubles(self, name: str, values: ArrayLike, meaning: str) -> None:
        """Add an array of doubles to `WEIGHTS`."""
        self._member("const double *", name, self.blob.doubles(values), meaning)

    def ints(self, name: str, values: ArrayLike, meaning: str) -> None:
        """Add an array of ints to `WEIGHTS`."""
        self._member("const int *", name, self.blob.ints(values), meaning)

    def dense(self, name: str, layer: DenseLayer, meaning: str) -> None:
        """Add a dense layer to `WEIGHTS`."""
        self._member("Dense ", name, self.blob.dense(layer), meaning)

    def dense_array(self, name: str, layers: Sequence[DenseLayer], meaning: str) -> None:
        """Add an array of dense layers to `WEIGHTS`."""
        self._member("Dense ", name, [self.blob.dense(layer) for layer in layers], meaning)

    def dense_on_runs(self, name: str, weight: Floats, rows: int, meaning: str) -> None:
        """Add a layer in which runs of neighbouring inputs have equal weights, as means do.

        It reads the buffer `name_sums`, of so many rows, which `sum_runs` fills by the table
        `NAME_STARTS`. So its size and its work do not grow with the length of a season.
        """
        starts = run_starts(weight)
        self.macro(f"{name.upper()}_RUNS", len(starts))
        self.table("int", f"{name.upper()}_STARTS", [*starts, len(weight)], "[run + 1]")
        self.buffer(f"{name}_sums", (rows, padded(len(starts))), "[row][run]: of a layer's inputs")
        self.dense(name, DenseLayer(weight[starts]), meaning)

    def layer(self, name: str) -> DenseLayer:
        """Return the dense layer whose weight has this name, in the precision that it will have."""
        if name in self.rounded:
            return self.rounded[name]
        return DenseLayer(self.weights[name], self.weights.get(bias_of(name)))

    def replace(self, *names: str) -> None:
        """Keep these entries of the table out of `WEIGHTS`, since a block stores another form."""
        self._replaced.update(names)

    def add_table_of_weights(self) -> None:
        """Add every weight of the model that no block has replaced."""
        for entry in weight_table(self.config):
            if entry.copies and entry.name not in self._replaced:
                self._add_entry(entry)

    def _add_entry(self, entry: Entry) -> None:
        """Add one entry. `layer{}.query.weight` becomes the array `layer_query[LAYERS]`."""
        stem = entry.name.removesuffix(".weight").replace(".{}", "").replace("{}", "")
        name = stem.replace(".", "_")

        def add(kind: str, member: str, copies: list[str], meaning: str) -> None:
            self._member(kind, member, copies if "{}" in entry.name else copies[0], meaning)

        if entry.rows:
            inputs, outputs = entry.shape
            layers = [self.blob.dense(self.layer(copy)) for copy in entry.names]
            add("Dense ", name, layers, f"{inputs} inputs, {outputs} outputs")
            return
        # Any other matrix is transposed, so that the C finds each of its columns as a padded row.
        matrices = [self.blob.rows(self.weights[copy].T) for copy in entry.names]
        add("const float *", name, matrices, "".join(f"[{size}]" for size in entry.shape[::-1]))
        if entry.biased:
            biases = [self.blob.floats(self.weights[bias_of(copy)]) for copy in entry.names]
            add("const float *", f"{name}_bias", biases, f"[{entry.shape[-1]}]")

    def _member(self, kind: str, name: str, value: str | list[str], meaning: str) -> None:
        """Add a member to `WEIGHTS`. A list of values makes it an array."""
        axis = ""
        if isinstance(value, list):
            axis = f"[{len(value)}]"
            value = braced(value)
        self.weight_members.append(_commented(f"    {kind}{name}{axis};", meaning))
        self.weight_values.append(f"    .{name} = {value},")


def run_starts(weight: Floats) -> list[int]:
    """Return the first input of each run of inputs that have equal weights."""
    differs_from_previous = (weight[1:] != weight[:-1]).any(axis=1)
    return [0, *(1 + np.flatnonzero(differs_from_previous)).tolist()]


def _commented(line: str, meaning: str) -> str:
    return f"{line} /* {meaning} */" if meaning else line


def _array(declaration: str, items: Iterable[object], meaning: str) -> str:
    # The source is compiled in parts, of which each uses only some of the arrays.
    return f"/* {meaning} */\n__attribute__((unused)) static const {declaration} = {braced(items)};"

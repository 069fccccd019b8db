"""A model as two C files: the package's own source, with the sizes and the weights filled in."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from duet_core.config import ModelConfig
from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_export.formats.metadata import Metadata, Precision
from duet_export.graph.weights import Weights
from duet_export.native.blob import DenseLayer
from duet_export.native.blocks import declare_model
from duet_export.native.blocks.forecast import public_sizes
from duet_export.native.declarations import Declarations

# Past either of these, ONNX Runtime is near the machine's limit already.
MOST_WEIGHTS = 50_000_000
MOST_CHANNELS = 64

_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)

# This finds the default prefix in names such as duet_forecast, DUET_OK and duet.c.
_DEFAULT_PREFIX = re.compile(r"\b(duet|DUET)(?=_|\.[ch]\b)")


@dataclass(frozen=True)
class CSource:
    """The text of `PREFIX.h` and of `PREFIX.c`."""

    prefix: str
    header: str
    code: str
    precision: Precision
    blob: bytes  # The code includes this as a file. It is empty if the code spells it out.


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that cannot start a name in C."""
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise ConfigError(
            f"{option('prefix')} takes a letter, then letters, digits and underscores; "
            f"got {prefix!r}"
        )


def check_size(config: ModelConfig) -> None:
    """Refuse a model that is too large to gain from being compiled."""
    is_too_wide = config.body and config.channels > MOST_CHANNELS
    if config.parameters > MOST_WEIGHTS or is_too_wide:
        raise ConfigError(
            f"native compiles models of up to {MOST_WEIGHTS:,} weights and {MOST_CHANNELS} "
            f"channels, and this one has {config.parameters:,} and {config.channels}. ONNX Runtime "
            "is as fast on larger ones: use duet-export onnx"
        )


def write_source(
    weights: Weights,
    metadata: Metadata,
    rounded: Mapping[str, DenseLayer],
    blob_as_file: bool = False,
) -> CSource:
    """Join the package's C files into one, around this model's sizes and weights.

    `rounded` holds any layers in fp16 or int8. With `blob_as_file`, the assembler includes the
    weights from a file, which is far quicker than compiling them from text.
    """
    assert metadata.library is not None
    prefix = metadata.library.prefix
    c = declare_model(weights, metadata, rounded)
    if blob_as_file:
        blob = c.blob.definition_from_file(f"{prefix}_blob")
    else:
        blob = c.blob.definition_as_text()
    constants = [blob, "const Weights WEIGHTS = {", *c.weight_values, "};", *c.definitions]
    # Each of these takes the place of the #include of its name.
    generated = {
        "duet.h": [f'#include "{prefix}.h"'],
        "generated_public_sizes.h": _public_lines(c, prefix),
        "generated_sizes.h": c.sizes,
        "generated_weights.h": c.weight_members,
        "generated_buffers.h": c.buffers,
        "generated_constants.h": constants,
    }
    return CSource(
        prefix=prefix,
        header=_expanded("duet.h", generated, prefix),
        code=_expanded("duet.c", generated, prefix),
        precision=metadata.precision,
        blob=c.blob.content if blob_as_file else b"",
    )


def _public_lines(c: Declarations, prefix: str) -> list[str]:
    # Writers read this comment, so that they do not destroy a model of other channels. With its
    # slashes and question marks escaped, no name can end the comment or form a trigraph.
    names = json.dumps(c.metadata.table.channels).replace("/", "\\u002f").replace("?", "\\u003f")
    lines = [f'/* "channels":{names} */']
    sizes = {**public_sizes(c.metadata), "SCRATCH_BYTES": c.scratch_bytes}
    for name, size in sizes.items():
        lines.append(f"#define {prefix.upper()}_{name} {size}")
    return lines


def _expanded(name: str, generated: Mapping[str, list[str]], prefix: str) -> str:
    """Return one of the package's C files under `prefix`, with the files that it includes in it."""

    def with_prefix(found: re.Match[str]) -> str:
        return prefix.upper() if found[1].isupper() else prefix

    text = resources.files(__package__).joinpath("c", name).read_text("utf-8")
    # Splitting at a group gives text and the name of an included file in turn.
    pieces = []
    for index, piece in enumerate(_INCLUDE.split(text)):
        if index % 2 == 0:
            pieces.append(_DEFAULT_PREFIX.sub(with_prefix, piece))
        elif piece in generated:
            # These lines hold the user's names, so they are never searched or renamed.
            pieces.append("\n".join(generated[piece]))
        else:
            pieces.append("\n" + _expanded(piece, generated, prefix))
    return "".join(pieces)

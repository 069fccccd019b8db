"""A model as two C files: the package's own source, with the sizes and the weights filled in."""

import re
from dataclasses import dataclass
from importlib import resources

from duet_core.errors import ConfigError
from duet_export.formats.metadata import Metadata
from duet_export.graph.weights import Folded
from duet_export.native.sizes import private_sizes, public_sizes
from duet_export.native.weights import write_constants

_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_PREFIX = re.compile(r"\b(duet|DUET)(?=_|\.[ch]\b)")


@dataclass(frozen=True)
class CSource:
    """The text of `PREFIX.h` and of `PREFIX.c`."""

    prefix: str
    header: str
    code: str


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that cannot start a name in C."""
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise ConfigError(
            f"--prefix takes a letter, then letters, digits and underscores; got {prefix!r}"
        )


def write_source(weights: Folded, metadata: Metadata) -> CSource:
    """Join the package's C files into one, around this model's sizes and weights."""
    assert metadata.library is not None
    prefix = metadata.library.prefix

    def renamed(text: str) -> str:
        return _PREFIX.sub(lambda found: prefix if found[1].islower() else prefix.upper(), text)

    # The constants hold the user's own names, so they are never searched or renamed.
    written = {
        "duet.h": f'#include "{prefix}.h"',
        "public_sizes.h": renamed(public_sizes(metadata)),
        "sizes.h": private_sizes(metadata),
        "weights.h": write_constants(weights, metadata),
    }

    def expanded(name: str) -> str:
        text = resources.files(__package__).joinpath("c", name).read_text("utf-8")
        parts = _INCLUDE.split(text)  # text, and the name of a file to include, in turn
        return "".join(
            (written.get(part) or "\n" + expanded(part)) if index % 2 else renamed(part)
            for index, part in enumerate(parts)
        )

    return CSource(prefix, expanded("duet.h"), expanded("duet.c"))

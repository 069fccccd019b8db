"""Column names as people retype them."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from duet_core.errors import DataError
from duet_core.messages import listing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def clean_name(name: object) -> str:
    """Strip a name's padding."""
    return unicodedata.normalize("NFC", str(name)).strip(" \t\r\n\xa0\ufeff\u200b")


def unguarded(text: str) -> str:
    """Take off any apostrophe that keeps a text from being a formula, to compare it."""
    return text[1:] if text[:1] == "'" and text[1:].startswith(FORMULA_STARTS) else text


@lru_cache(maxsize=2**15)
def match_key(name: Hashable) -> str:
    """Return the form under which two spellings of a name are equal."""
    plain = unicodedata.normalize("NFKC", unguarded(clean_name(name)))
    return " ".join(plain.casefold().replace("_", " ").split())


def locate(wanted: Sequence[str], present: Sequence[str], what: str = "column") -> list[int]:
    """Find each wanted name in `present`. An exact spelling wins over one that only matches."""
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if not wanted:
        return []
    places = defaultdict(list)
    for index, name in enumerate(present):
        places[match_key(name)].append(index)
    exactly_wanted = {clean_name(name) for name in wanted}
    found, missing = [], []
    for name in wanted:
        similar = places[match_key(name)]
        exact = [index for index in similar if present[index] == clean_name(name)]
        matches = exact or [index for index in similar if present[index] not in exactly_wanted]
        if len(matches) > 1:
            twins = listing(present[index] for index in matches)
            raise DataError(f"more than one {what} matches {name!r} ({twins}); rename one")
        found += matches
        missing += [] if matches else [name]
    if missing:
        raise DataError(f"no {what} named {listing(missing)}; found {listing(present, 12)}")
    if len(set(found)) < len(found):
        raise DataError(f"a {what} is named twice in {listing(wanted)}")
    return found

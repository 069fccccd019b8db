"""Column names as people retype them."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from duet_core.errors import DataError
from duet_core.messages import listing

# A spreadsheet runs a cell as a formula if it starts with one of these.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

# These are white space, the no-break space, the byte order mark and the zero-width space.
_PADDING = " \t\r\n\xa0\ufeff\u200b"

# A message on an absent column lists so many present ones, enough to show most tables whole.
_MOST_COLUMNS_LISTED = 12


def clean_name(name: object) -> str:
    """Return a name as text, without its padding."""
    return unicodedata.normalize("NFC", str(name)).strip(_PADDING)


def unguarded(text: str) -> str:
    """Take off any apostrophe that keeps a text from being a formula, to compare it."""
    is_guarded = text.startswith("'") and text[1:].startswith(FORMULA_STARTS)
    return text[1:] if is_guarded else text


@lru_cache(maxsize=2**15)
def match_key(name: Hashable) -> str:
    """Return the form under which two spellings of a name are equal.

    It ignores case, and takes an underscore or any run of spaces as one space.
    """
    plain = unicodedata.normalize("NFKC", unguarded(clean_name(name)))
    words = plain.casefold().replace("_", " ").split()
    return " ".join(words)


def locate(wanted: Sequence[str], present: Sequence[str], what: str = "column") -> list[int]:
    """Return the place of each wanted name in `present`. `what` is their noun in messages.

    An exact spelling wins over one that only matches.
    """
    if isinstance(wanted, str):
        wanted = [wanted]
    if not wanted:
        return []
    places_by_key = defaultdict(list)
    for place, name in enumerate(present):
        places_by_key[match_key(name)].append(place)
    exactly_wanted = {clean_name(name) for name in wanted}

    found = []
    missing = []
    for name in wanted:
        similar = places_by_key[match_key(name)]
        exact = [place for place in similar if present[place] == clean_name(name)]
        # A column that another wanted name spells exactly belongs to that name.
        matches = exact or [place for place in similar if present[place] not in exactly_wanted]
        if len(matches) > 1:
            twins = listing(present[place] for place in matches)
            raise DataError(f"more than one {what} matches {name!r} ({twins}); rename one")
        if matches:
            found.append(matches[0])
        else:
            missing.append(name)

    if missing:
        shown = listing(present, _MOST_COLUMNS_LISTED) or "none"
        raise DataError(f"no {what} named {listing(missing)}; found {shown}")
    if len(set(found)) < len(found):
        raise DataError(f"a {what} is named twice in {listing(wanted)}")
    return found

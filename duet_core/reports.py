"""Reports are typed inside, and plain dicts at the public edge."""

from typing import Any

import msgspec


class Report(msgspec.Struct, frozen=True):
    """A field that is `msgspec.UNSET` is left out of the dict."""

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain dicts and lists."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields

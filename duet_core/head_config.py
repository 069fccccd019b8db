"""The sizes and constants that fix the seasonal head's function. A model stores its own."""

from msgspec import Struct


class HeadConfig(Struct, frozen=True, kw_only=True):
    """Everything about a seasonal head that its weights were learned for."""

    reads_raw_windows: bool = False

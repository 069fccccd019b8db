"""This is the one place that holds the release's version."""

__version__ = "0.5.0"

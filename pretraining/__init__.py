"""Pretraining the seasonal head, on simulated series alone. It is not part of the package."""

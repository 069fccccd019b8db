"""Exporting a user's own PyTorch forecaster: rewriting it, tracing it and gating its graph."""

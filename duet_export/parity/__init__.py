"""Proving a runner against the eager model. Nothing here knows a backend."""

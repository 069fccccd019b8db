"""This package measures the latency of model files."""

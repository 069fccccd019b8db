"""This package writes model repositories for Triton Inference Server."""

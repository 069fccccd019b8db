"""Folded weights to C, and C to a library."""

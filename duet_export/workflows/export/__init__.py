"""This package turns a checkpoint into a verified file. Start at `pipeline.py`."""

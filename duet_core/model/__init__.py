"""The DUET model, one block a file. `duet.py` puts them together."""

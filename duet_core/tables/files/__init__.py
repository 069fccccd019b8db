"""The first stage of reading turns a file or a frame into named columns of cells.

It starts at `sources.read_cells`.
"""

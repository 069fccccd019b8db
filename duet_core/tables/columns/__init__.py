"""The third stage of reading finds the time, the entities, the channels and the known values.

It starts at `meaning.read_rows`, and its result is a `rows.Rows`.
"""

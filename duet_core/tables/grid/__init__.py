"""The last stage of reading lays the rows on a regular time grid, where every gap shows.

`reader.py` calls its steps in this order:

1. `resampling` snaps or gathers rows by a `rule`, with `row_kind`, `copies` and `partial_bins`.
2. `frequency` finds the `timeaxis`.
3. `placement` makes the `table`, and `misfits` explains the times that do not fit.
4. `ends` settles where each history ends.
5. `filling` puts zeros or earlier values in the gaps, and `gaps` explains those that remain.
"""

"""This package reads users' files and frames into a `Table`, and writes forecasts back.

Other packages import only the names below. Reading starts at `reader.py`, and has four stages:
`files` gives columns of cells, `values` gives numbers and times, `columns` says what each column
means, and `grid` lays the rows on a regular time grid.
"""

from duet_core.tables.cutoffs import at_or_before, rows_from
from duet_core.tables.files.sources import Source, is_polars, rereadable
from duet_core.tables.future import known_ahead, known_values, local_clock
from duet_core.tables.grid.filling import as_filled_and_padded
from duet_core.tables.grid.gaps import advice_on_skipping
from duet_core.tables.grid.table import Table
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import latest_windows, windows_in, windows_over
from duet_core.tables.writer import choose_format, encode, frame_writer, times_as_given

"""Real windows for a gate, from a table that the user names."""

from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table, read_table, windows_in
from duet_export.formats.metadata import Metadata


def read_windows(
    data: Source, options: TableOptions | None, metadata: Metadata, with_future: bool = False
) -> Windows:
    """Read a table as the model does, and return all of its windows."""
    table = read_table(data, options, metadata.table).for_lookback(metadata.model.lookback)
    return all_windows(table, metadata, with_future).interleaved()


def all_windows(table: Table, metadata: Metadata, with_future: bool = False) -> Windows:
    """Return every window of a table, with its future if that is needed."""
    config, schema = metadata.model, metadata.table
    horizon = config.horizon if with_future or schema.known else 0
    windows = windows_in(table, config.lookback, horizon, schema.split, "all")
    if not len(windows):
        raise DataError(f"--data has no run of {config.lookback + horizon:,} rows to make a window")
    return windows

"""Real windows for a gate, from a table that the user names."""

from duet_core.data.options import TableOptions
from duet_core.data.reader import read_table
from duet_core.data.sources import Source
from duet_core.data.windows import Windows
from duet_core.errors import DataError
from duet_export.runtime.metadata import Metadata


def read_windows(data: Source, options: TableOptions | None, metadata: Metadata) -> Windows:
    config, schema = metadata.model, metadata.table
    table = read_table(data, options, schema)
    # fp32 is compared with the eager model alone, so its windows need no future.
    horizon = 0 if metadata.precision == "fp32" else config.horizon
    windows = table.windows(config.lookback, horizon, schema.split, "all")
    if not len(windows):
        raise DataError(f"--data has no run of {config.lookback + horizon:,} rows to make a window")
    return windows

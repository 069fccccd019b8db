"""The options of the table that a gate may be given. Checking them needs no pandas."""

from duet_core.errors import ConfigError
from duet_core.messages import option
from duet_core.table_options import TableKeywords, TableOptions, merge_options


def options_of_data(
    data: object, table: TableOptions | None, keywords: TableKeywords
) -> TableOptions:
    """Merge a call's table options, and refuse them if there is no table to apply them to."""
    options = merge_options(table, keywords)
    if data is None and options != TableOptions():
        raise ConfigError(f"the options for reading a table need that table: pass {option('data')}")
    return options

"""Each file of the collection against its clean twin, as the collection's README lists."""

import re
import shlex

import numpy as np
import pytest

from duet_core import TableOptions
from duet_core.data.schema import Split
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import windows_in
from duet_export import DataError
from duet_export.cli import command
from tests.support import FIXTURES

TABLES = FIXTURES / "tables"


def options(flags):
    given = command.commands["train"].make_context("train", ["-", *shlex.split(flags)]).params
    return TableOptions(**{name: given[name] for name in TableOptions.__dataclass_fields__})


def listed():
    rows = re.findall(
        r"^\| `([^`]+)` \|(.*)\|(.*)\|$", (TABLES / "README.md").read_text("utf-8"), re.M
    )
    assert len(rows) >= 50
    return rows


@pytest.mark.parametrize("row", listed(), ids=lambda row: row[0])
def test_a_file_reads_as_its_twin_or_is_refused_by_its_cause(row):
    name, about, right = row
    both = "".join(re.findall(r"Both take `([^`]+)`", about))
    if "a message" in right:
        with pytest.raises(DataError, match=re.escape(re.findall("`([^`]+)`", right)[0])):
            windows_in(read_table(TABLES / name), 12, 3, Split(), "all")
        return
    own = "".join(re.findall(r"with `([^`]+)`", right))
    table = read_table(TABLES / name, options(f"{both} {own}"))
    twin = read_table(TABLES / f"{re.split('[./]', name)[0]}.clean.csv", options(both))
    assert table.channels == twin.channels
    np.testing.assert_allclose(table.values, twin.values, 1e-6)
    if "times are 30000 lower" not in about:
        times = [one.axis.times(one.ticks) for one in (table, twin)]
        assert (times[0] == times[1]).all()

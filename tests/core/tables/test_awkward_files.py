"""Each file of the shared collection against its clean twin, as the collection's README lists."""

import re
import shlex

import numpy as np
import pytest

from duet_core import TableOptions
from duet_core.data.splits import Split
from duet_core.tables.reader import read_table
from duet_core.tables.windowing import windows_in
from duet_export import DataError
from duet_export.cli import command
from tests.support import shared


def options(flags):
    given = command.commands["train"].make_context("train", ["-", *shlex.split(flags)]).params
    return TableOptions(**{name: given[name] for name in TableOptions.__dataclass_fields__})


def test_every_file_reads_as_its_twin_or_is_refused_by_its_cause():
    folder = shared("tables")
    rows = re.findall(
        r"^\| `([^`]+)` \|(.*)\|.*\|(.*)\|$", (folder / "README.md").read_text(), re.M
    )
    assert len(rows) >= 50
    for name, about, right in rows:
        both = "".join(re.findall(r"Both take `([^`]+)`", about))
        if "a message" in right:
            with pytest.raises(DataError, match=re.escape(re.findall("`([^`]+)`", right)[0])):
                windows_in(read_table(folder / name), 12, 3, Split(), "all")
            continue
        own = "".join(re.findall(r"with `([^`]+)`", right))
        table = read_table(folder / name, options(f"{both} {own}"))
        twin = read_table(folder / f"{re.split('[./]', name)[0]}.clean.csv", options(both))
        assert table.channels == twin.channels, name
        np.testing.assert_allclose(table.values, twin.values, 1e-6, err_msg=name)
        if "times are 30000 lower" not in about:
            times = [one.axis.times(one.ticks) for one in (table, twin)]
            assert (times[0] == times[1]).all(), name

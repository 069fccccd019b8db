"""Finding rows that a list of events holds twice, because two exports of it overlapped.

One repeated row may be a second sale. A long run of them is a copy.
"""

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Integers
from duet_core.errors import DataError
from duet_core.messages import option
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.values.zones import micros

# One large order can repeat a few rows, so a copy has at least this many different ones.
_FEWEST_COPIED_ROWS = 8

# A run is a copy if the table's other repeats would give it this seldom.
_CHANCE_OF_A_FALSE_COPY = 1e-6

# However busy a list is, chance makes a row's count even at most half of the time.
_HIGHEST_CHANCE_OF_A_MULTIPLE = 0.5

# A copy may begin or end in the middle of a day, so a few of its rows need not match.
_NEARLY_ALL = 0.9

# `duplicates` keeps one row for each time. It is advised only if that loses next to no real event.
_FEW_SHARED_TIMES = 0.01


def check_no_copies(rows: Rows, context: ReadContext) -> None:
    """Refuse a list of events in which a long run of rows is repeated exactly."""
    rows = rows.take(rows.has_value)
    assert isinstance(rows.times, pd.DatetimeIndex)
    events = pd.DataFrame({"series": rows.series, "time": micros(rows.times)})
    content = pd.concat([events, pd.DataFrame(rows.values)], axis=1)
    # Rows that are exactly alike share a twin number.
    events["twin"], distinct = pd.factorize(pd.util.hash_pandas_object(content, index=False))
    if len(events) - len(distinct) < _FEWEST_COPIED_ROWS:
        return
    for find_copy in (_appended_again, _doubled_in_place, _repeated_within_a_time):
        is_copied = find_copy(events)
        if is_copied.any():
            break
    else:
        return

    of_those_series = events["series"].isin(events["series"][is_copied])
    is_throughout = is_copied[of_those_series].mean() >= _NEARLY_ALL
    if is_throughout and context.options.rows_are == "events":
        return
    repeats = np.flatnonzero(is_copied & events["twin"].duplicated().to_numpy())
    advice = "Remove the copy"
    shares_a_time = events.drop_duplicates("twin").duplicated(["series", "time"])
    repeats_elsewhere = events["twin"][~is_copied].duplicated()
    if shares_a_time.sum() + repeats_elsewhere.sum() <= _FEW_SHARED_TIMES * len(events):
        advice += f", or keep one row for each time with {option('duplicates', 'first')}"
    if is_throughout:
        advice += f". If every row is real, pass {option('rows_are', 'events')}"
    raise DataError(
        f"the rows from {rows.times[repeats].min()} to {rows.times[repeats].max()} are given more "
        f"than once (from {rows.lines.name} {rows.lines[repeats[0]]} on), as when exports overlap, "
        f"and would be summed twice. {advice}"
    )


def _appended_again(events: pd.DataFrame) -> Booleans:
    """Mark a copy and its original, in a file whose times go back only to repeat earlier rows."""
    series = events["series"]
    is_newest_first = np.sign(events["time"].groupby(series).diff()).sum() < 0
    time = -events["time"] if is_newest_first else events["time"]
    goes_back = (time < time.groupby(series).cummax()).to_numpy()
    twin = events["twin"].to_numpy()
    again = np.bincount(twin, goes_back)
    at_first = np.bincount(twin, ~goes_back)
    is_repeat = (again > 0) & (at_first > 0) & (again % np.maximum(at_first, 1) == 0)
    repeats = np.count_nonzero(is_repeat)
    if repeats < max(_FEWEST_COPIED_ROWS, _NEARLY_ALL * np.count_nonzero(again)):
        return np.zeros(len(events), bool)
    return np.asarray(is_repeat[twin])


def _doubled_in_place(events: pd.DataFrame) -> Booleans:
    """Mark a run of times whose rows all come twice or three times, in a file of any order."""
    twin = events["twin"].to_numpy()
    twins = events.drop_duplicates("twin")
    copies = np.bincount(twin)
    # The copy may be of the whole table, or of one series.
    for group in (np.zeros(len(twins), np.int64), twins["series"].to_numpy()):
        for factor in (2, 3):
            is_in_run = _unlikely_runs(copies % factor == 0, group, twins["time"].to_numpy())
            if is_in_run.any():
                return np.asarray(is_in_run[twin])
    return np.zeros(len(events), bool)


def _unlikely_runs(is_multiple: Booleans, group: Integers, time: Integers) -> Booleans:
    """Mark the rows in each run of a group's times that holds only multiples, beyond chance."""
    by_time = pd.Series(is_multiple).groupby([group, time])
    times = by_time.agg(["all", "size"]).rename_axis(["group", "time"]).reset_index()
    run = (times["all"].ne(times["all"].shift()) | times["group"].diff().ne(0)).cumsum()
    length = times.groupby(run)["size"].transform("size")
    rows = times.groupby(run)["size"].transform("sum")

    # The group's other times show how often a time holds only multiples, by Laplace's rule.
    by_group = times.groupby("group")["all"]
    other_multiples = by_group.transform("sum") - length
    other_times = by_group.transform("size") - length
    usual_chance = ((other_multiples + 1) / (other_times + 2)).clip(0, 1)
    chance = np.minimum(usual_chance**length, _HIGHEST_CHANCE_OF_A_MULTIPLE**rows)
    is_unlikely = len(times) * chance < _CHANCE_OF_A_FALSE_COPY
    is_copy = times["all"] & is_unlikely & (rows >= _FEWEST_COPIED_ROWS)
    return np.asarray(is_copy.to_numpy()[by_time.ngroup()])


def _repeated_within_a_time(events: pd.DataFrame) -> Booleans:
    """Mark a copy and its original, where one time's first rows come again in the same order.

    Exports overlap so if their times are bare dates, and one starts on the day that the last ended.
    """
    is_copied = np.zeros(len(events), bool)
    for keys in (["time"], ["series", "time"]):
        moment = events.groupby(keys).ngroup().to_numpy()
        in_order = np.argsort(moment, kind="stable")
        # In a file with the newest row first, a time's first rows are at its end.
        for rows in (in_order, in_order[::-1]):
            is_copied[rows] |= _starts_again(events["twin"].to_numpy()[rows], moment[rows])
    return is_copied


def _starts_again(twin: Integers, moment: Integers) -> Booleans:
    """Mark each moment's first rows and the copy right after them. Its rows lie together."""
    is_first = np.diff(moment, prepend=-1) != 0
    first_of_row = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    is_new = ~pd.Series(twin).duplicated().to_numpy()
    different_before: Integers = np.cumsum(is_new) - is_new
    different_before -= different_before[first_of_row]
    may_start_copy = (twin == twin[first_of_row]) & (different_before >= _FEWEST_COPIED_ROWS)
    # Checking each start's next rows all at once leaves few starts for the loop.
    starts = np.flatnonzero(may_start_copy)
    for ahead in range(1, _FEWEST_COPIED_ROWS):
        next_twins = twin.take(starts + ahead, mode="clip")
        starts = starts[next_twins == twin[first_of_row[starts] + ahead]]
    copies = np.bincount(twin)
    repeated = np.count_nonzero(copies > 1)
    moments = np.count_nonzero(is_first)

    is_copied = np.zeros(len(twin), bool)
    for start in starts.tolist():
        first = first_of_row[start]
        stop = start + (start - first)
        if not np.array_equal(twin[first:start], twin[start:stop]):
            continue
        different = int(different_before[start])
        # The other rows show how often one is repeated, by Laplace's rule. On a rota, most are.
        usual_chance = (repeated - different + 1) / (len(copies) - different + 2)
        if moments * usual_chance**different < _CHANCE_OF_A_FALSE_COPY:
            is_copied[first:stop] = True
    return is_copied

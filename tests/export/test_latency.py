import itertools

import pytest

from duet_export.latency import measure, percentiles


def test_candidates_take_turns_and_warm_up_is_not_counted():
    calls = []

    def timer(name):
        return lambda: calls.append(name) or float(calls.count(name))

    samples = measure({name: timer(name) for name in "abc"}, seconds=0)
    turns = [name for name, _ in itertools.groupby(calls)]
    assert "".join(turns[:12]) == "abc" + "abc" + "bca" + "cab"
    assert samples["a"] == [3, 5, 7, 9, 11]


def test_percentiles_are_in_milliseconds():
    figures = percentiles([n / 1000 for n in range(101)])
    assert figures == pytest.approx({"p50_ms": 50, "p95_ms": 95, "p99_ms": 99})

"""The timing logic, on a clock that only the test moves."""

import itertools

import pytest

from duet_export.workflows import latency


class Clock:
    """Work leaves a thread spinning for `spin` seconds, which doubles the cost of others' work."""

    def __init__(self, spin=0.0):
        self.now = self.cpu = self.busy_until = 0.0
        self.spin, self.calls = spin, []

    def perf_counter(self):
        return self.now

    def process_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.cpu += min(max(self.busy_until - self.now, 0), seconds)
        self.now += seconds

    def work(self, name, seconds):
        cold = self.calls[-1:] != [name]
        disturbed = self.now < self.busy_until and (cold or self.disturbed)
        self.disturbed = disturbed
        self.now += seconds * (1 + disturbed) * (3 if cold else 1)
        self.busy_until = self.now + self.spin
        self.calls.append(name)


def measured(clock, monkeypatch, seconds):
    monkeypatch.setattr(latency, "time", clock)
    costs = {"a": 0.001, "b": 0.004, "c": 0.01}
    timers = {name: latency.wall_clock(clock.work, name, cost) for name, cost in costs.items()}
    return costs, latency.measure(timers, seconds)


@pytest.mark.parametrize("spin", [0, 0.2])
def test_each_gets_its_own_warm_undisturbed_time_for_as_long_as_was_asked(spin, monkeypatch):
    costs, samples = measured(Clock(spin), monkeypatch, seconds=2)
    for name, cost in costs.items():
        assert samples[name] == pytest.approx([cost] * len(samples[name]))
        assert 2 <= round(sum(samples[name]), 6) <= 2 + 5 * cost + 1e-6


def test_candidates_take_turns_in_a_rotating_order(monkeypatch):
    clock = Clock()
    _, samples = measured(clock, monkeypatch, seconds=0)
    turns = "".join(name for name, _ in itertools.groupby(clock.calls))
    assert turns == "abc" + "abc" + "bca" + "cab" + "abc" + "bca"
    assert [len(one) for one in samples.values()] == [5, 5, 5]


def test_a_thread_that_never_rests_is_waited_for_only_so_long(monkeypatch):
    clock = Clock(spin=1e9)
    monkeypatch.setattr(latency, "time", clock)
    clock.work("a", 0)
    latency.wait_until_idle(limit=0.5)
    assert clock.now == pytest.approx(0.5, abs=0.011)


def test_percentiles_are_of_a_skewed_sample_in_any_order_and_in_milliseconds():
    samples = [n**2 / 1000 for n in reversed(range(101))]
    assert latency.percentiles(samples) == pytest.approx([50**2, 95**2, 99**2])

"""The verdict that `evaluate` prints on a band's coverage."""

from duet_export.cli.reports.evaluate import _coverage_verdict


def failed_report(overall, **of_months):
    def scores(coverage):
        return {"intervals": {"80": {"coverage": coverage}}}

    months = {name: scores(coverage) for name, coverage in of_months.items()}
    limits = {"min_coverage": 75, "stock": None, "passed": False}
    return scores(overall) | limits | {"periods": {"month": months}}


def test_a_period_with_no_score_is_not_blamed():
    verdict = _coverage_verdict(failed_report(78, may=None, june=60))
    assert "covers 60.0% in month june" in verdict


def test_no_score_at_all_is_not_called_a_coverage_of_zero():
    assert "no outcome could be scored" in _coverage_verdict(failed_report(None, may=None))

"""A level at which float32 loses the changes is found in any entity of a panel."""

import numpy as np
import pytest

from duet_core.data import limits
from duet_core.errors import DataError


def is_refused(check, *arguments):
    try:
        check(*arguments, ["y"])
    except DataError:
        return True
    return False


@pytest.mark.parametrize("place", [0, 3, 6])
def test_a_panel_is_refused_exactly_where_one_of_its_entities_would_be(place, monkeypatch):
    monkeypatch.setattr(limits, "_VALUES_SCREENED_AT_ONCE", 16)
    generator = np.random.default_rng(0)
    verdicts = []
    for level in np.geomspace(1e5, 1e8, 40):
        entities = generator.normal(size=(7, 30, 1))
        entities[place] += level
        alone = is_refused(limits.check_precision, entities[place])
        panel = (entities.reshape(-1, 1), 30 * np.arange(8))
        assert is_refused(limits.check_precision_by_entity, *panel) == alone
        verdicts.append(alone)
    assert (verdicts[0], verdicts[-1]) == (False, True)

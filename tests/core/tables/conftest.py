import pytest

from duet_core.messages import NAMES_FLAGS


@pytest.fixture(autouse=True)
def as_in_a_command():
    """These tests spell each option as its flag. `tests/core/test_errors.py` has the keywords."""
    earlier = NAMES_FLAGS.set(True)
    yield
    NAMES_FLAGS.reset(earlier)

"""Nothing that a release offered is lost. A release adds to the list, and never takes from it."""

import pytest

from tests.release import surface
from tests.support import FIXTURES, make_frame

RELEASED = set((FIXTURES / "surface.txt").read_text().splitlines())


def lost(current, *kinds):
    released = {line for line in RELEASED if line.split()[0] in kinds}
    assert len(released) > 50
    return sorted(released - set(current))


def test_every_public_name_and_keyword_is_kept():
    assert lost(surface.python_names(), "python") == []


def test_every_flag_is_kept():
    assert lost(surface.flags(), "flag") == []


@pytest.mark.slow
def test_every_report_key_metadata_key_and_tensor_is_kept(tmp_path):
    current = surface.reports(make_frame(1000), tmp_path)
    assert lost(current, "json", "dict", "checkpoint", "metadata", "tensor", "columns") == []


@pytest.mark.slow
def test_every_key_of_tuning_comparing_and_known_values_is_kept(tmp_path):
    assert lost(surface.cycle_reports(make_frame(1000), tmp_path), "cycle") == []


@pytest.mark.slow
def test_every_key_of_quantiles_calibration_and_libraries_is_kept(tmp_path):
    assert lost(surface.planning_reports(make_frame(1000), tmp_path), "planning") == []


@pytest.mark.integration
def test_every_key_about_an_engine_is_kept(trained, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    assert lost(surface.engine_reports(trained.pt, tmp_path), "engine") == []

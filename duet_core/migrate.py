"""Upgrading files of earlier formats as they load. No other module knows those formats."""

from collections.abc import Mapping, Sequence
from typing import Any

from duet_core.errors import ModelFileError

# Checkpoints and exported files' metadata are always written in this format.
FORMAT_VERSION = 5

Json = dict[str, Any]

# Up to format 4, the seasonal head's function lived in the code. This is that function.
FORMAT_4_HEAD: Json = {
    "window": None,
    "known_network": True,
    "point_is_median": False,
    "grid": [0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975, 0.995],
    "window_width": 128,
    "step_width": 32,
    "step_blocks": 2,
    "cycles": 23,
    "long_seasons": 3,
    "plain_cycle": 6,
    "scored_cycles": 14,
    "fewest_scored": 72,
    "most_scored": 1024,
    "unit_errors": 72,
    "error_floor": 0.004,
    "near_zero": 0.25,
    "far_from_zero": 1e3,
    "reach": 4.0,
}


def upgraded(header: Json, version: object, name: str) -> Json:
    """Return a checkpoint's header, or an exported file's metadata, as today's format has it.

    Formats 1 and 2 only lack keys, whose defaults keep the arithmetic that such a model had.
    """
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ModelFileError(
            f"{name} has format {version}, and this release reads up to format {FORMAT_VERSION}. "
            "Upgrade duet-export"
        )
    if version <= 3:
        _from_format_3(header)
    if version <= 4:
        _from_format_4(header)
    return header


def _from_format_3(header: Json) -> None:
    model = header["model"]
    model["cardinalities"] = model.pop("known_levels", [])

    table = header.get("table") or header["schema"]
    id_column = table.pop("id_column", None)
    if not table.get("id_columns"):
        table["id_columns"] = [id_column] if id_column else []

    losses = [epoch["validation_loss"] for epoch in header.get("epochs", ())]
    if losses:
        # Its weights were those of the last epoch that tied with the best one so far.
        tie = 1 + header["training"].get("tie_tolerance", 0)
        kept = max(
            epoch for epoch, loss in enumerate(losses) if loss <= tie * min(losses[: epoch + 1])
        )
        header["kept_epoch"] = kept + 1
        header["validation_loss"] = losses[kept]


def _from_format_4(header: Json) -> None:
    model = header["model"]
    if model.get("head") == "seasonal":
        model["head_config"] = FORMAT_4_HEAD


def began_with(content: Json) -> Json | None:
    """Return what a checkpoint's run began with. Format 1 kept its checksum with the optimiser."""
    if content.get("began_with"):
        stored: Json = content["began_with"]
        return stored
    resume = content["resume"] or {}
    return {"data": resume["data"]} if "data" in resume else None


def predates_checksums(header: Json) -> bool:
    """Tell whether an exported file's metadata, as stored, is from before files had a checksum."""
    return header["format_version"] == 1 and not header.get("checksum")


def names_of_interval_constants(inputs_of: Mapping[str, Sequence[str]]) -> tuple[str, str]:
    """Return the names of the half-widths and of the floor in a graph of formats 1 to 4.

    `inputs_of` lists the inputs of the node that makes each tensor. Those formats left both
    constants unnamed, and wrote `upper = centre + reshape(spread + floor) * half_widths`.
    """
    reshaped, half_widths = inputs_of[inputs_of["upper"][1]]
    _, floor = inputs_of[inputs_of[reshaped][0]]
    return half_widths, floor

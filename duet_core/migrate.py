"""Upgrading files of earlier formats as they load. No other module knows those formats."""

from typing import Any

from duet_core.errors import ModelFileError

FORMAT_VERSION = 5  # of checkpoints and of exported files' metadata, which is all that is written

Json = dict[str, Any]


def upgraded(header: Json, version: object, name: str) -> Json:
    """Return a checkpoint's header, or an exported file's metadata, as today's format has it.

    Formats 1 and 2 only lack keys, whose defaults keep the arithmetic that such a model had.
    """
    if version not in range(1, FORMAT_VERSION + 1):
        raise ModelFileError(
            f"{name} has format {version}, and this release reads up to format {FORMAT_VERSION}. "
            "Upgrade duet-export"
        )
    return header if version >= 4 else _from_format_3(header)


def _from_format_3(header: Json) -> Json:
    model, table = header["model"], header.get("table") or header["schema"]
    model["cardinalities"] = model.pop("known_levels", [])
    one_id = table.pop("id_column", None)
    table["id_columns"] = table.get("id_columns") or ([one_id] if one_id else [])
    if losses := [epoch["validation_loss"] for epoch in header.get("epochs", ())]:
        # Its weights were those of the last epoch that tied with the best one so far.
        tie = 1 + header["training"].get("tie_tolerance", 0)
        kept = max(at for at, loss in enumerate(losses) if loss <= tie * min(losses[: at + 1]))
        header |= {"kept_epoch": kept + 1, "validation_loss": losses[kept]}
    return header


def began_with(content: Json) -> Json | None:
    """Return what a checkpoint's run began with. Format 1 kept its checksum with the optimiser."""
    resume = content["resume"] or {}
    return content.get("began_with") or ({"data": resume["data"]} if "data" in resume else None)

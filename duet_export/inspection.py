"""What a model file holds, and what the model decides on real windows."""

from typing import Any

import msgspec
import numpy as np

from duet_core.config import as_settings
from duet_core.data.options import TableOptions
from duet_core.errors import ConfigError
from duet_core.imports import naming_extras
from duet_export.runtime.loading import ModelFile
from duet_export.runtime.metadata import INPUT, Metadata

_MAX_CELLS = 2**26  # of masks, over all the windows looked at


def summarise(file: ModelFile) -> dict[str, Any]:
    metadata = file.metadata()
    fields = msgspec.to_builtins(metadata)
    summary: dict[str, Any] = {
        "file": file.name,
        "kind": file.kind,
        "bytes": len(file.content),
    } | fields
    summary["self_test"] = {"windows": len(metadata.self_test.windows)}
    if summary["intervals"]:
        del summary["intervals"]["quantiles"]
    if file.kind == "checkpoint":
        from duet_export.checkpoints import as_checkpoint

        checkpoint = as_checkpoint(file)
        for graph_only in ("target", "distances", "self_test", "written_by"):
            del summary[graph_only]
        losses = [epoch.validation_loss for epoch in checkpoint.epochs]
        summary["training"] = as_settings(checkpoint.training) | {
            "epochs_run": len(losses),
            "kept_epoch": checkpoint.kept_epoch,
            "validation_loss": losses[checkpoint.kept_epoch - 1] if losses else None,
            "resumable": checkpoint.resume is not None,
            "parity_windows": len(checkpoint.validation or ()),
        }
    return summary


def decisions(file: ModelFile, data: Any, options: TableOptions | None) -> dict[str, Any]:
    """The share of rows that each expert takes, and of windows in which i attends to j."""
    with naming_extras():
        import onnx

        from duet_export.graph.decisions import GATES, MASK
        from duet_export.graph.writer import with_outputs
    from duet_export.real_windows import read_windows
    from duet_export.runtime.sessions import cpu_session

    content, metadata = _graph(file)
    config = metadata.model
    windows = read_windows(data, options, metadata)
    windows = windows.spread_out(int(np.clip(_MAX_CELLS // config.channels**2, 16, 4096)))
    tensors = [GATES, MASK] if config.channels > 1 else [GATES]
    session = cpu_session(with_outputs(onnx.load_from_string(content), tensors))
    routed, weight = np.zeros((2, config.experts))
    attended = np.zeros((config.channels, config.channels))
    for batch in windows.batches():
        gates, *mask = session.run(tensors, {INPUT: batch.history()})
        routed += (gates > 0).mean(0) * len(batch)
        weight += gates.mean(0) * len(batch)
        attended += mask[0].sum(0) if mask else len(batch)
    return {
        "windows": len(windows),
        "expert_share": (routed / len(windows)).tolist(),
        "expert_weight": (weight / len(windows)).tolist(),
        "channels": list(metadata.table.channels),
        "attention": (attended / len(windows)).tolist(),
    }


def _graph(file: ModelFile) -> tuple[bytes, Metadata]:
    if file.kind == "engine":
        raise ConfigError("an engine hides its decisions; inspect its checkpoint or ONNX file")
    if file.kind == "onnx":
        return file.content, file.metadata()
    from duet_export.checkpoints import as_checkpoint, describe
    from duet_export.graph.folding import fold
    from duet_export.graph.writer import choose_distances, write_onnx

    checkpoint = as_checkpoint(file)
    distances = choose_distances(checkpoint.config.channels, "onnxruntime")
    metadata = msgspec.structs.replace(describe(checkpoint), distances=distances)
    return write_onnx(fold(checkpoint), metadata), metadata

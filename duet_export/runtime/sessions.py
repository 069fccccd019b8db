"""Opening ONNX Runtime sessions, and checking that they hold one of our models."""

from typing import Any

from duet_core.errors import ModelFileError
from duet_core.imports import naming_extras
from duet_export.runtime.metadata import INPUT, METADATA_KEY, OUTPUT, Metadata
from duet_export.runtime.threads import available_threads


def session_options(threads: int | None) -> Any:
    with naming_extras():
        import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or available_threads()
    options.log_severity_level = 4  # its errors reach us as exceptions
    return options


def cpu_session(content: bytes, threads: int | None = None, name: str = "the model") -> Any:
    options = session_options(threads)
    import onnxruntime

    if not content:
        raise ModelFileError(f"{name} is empty")
    try:
        return onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its exception classes share no other base
        if "INVALID_PROTOBUF" in str(error) or "No graph" in str(error) or "opset in" in str(error):
            raise ModelFileError(
                f"{name} is truncated, damaged, or not a checkpoint, ONNX file or engine"
            ) from error
        raise ModelFileError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {name}: {error}"
        ) from error


def read_metadata(session: Any, name: str) -> Metadata:
    text = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
    if text is None:
        raise ModelFileError(
            f"{name} is an ONNX model without '{METADATA_KEY}' metadata: it was not written by "
            "duet-export, or its end is cut off"
        )
    metadata = Metadata.from_json(text, name)
    config = metadata.model
    claimed = [
        (INPUT, [config.lookback, config.channels]),
        (OUTPUT, [config.horizon, config.channels]),
    ]
    found = [(one.name, one.shape[1:]) for one in (*session.get_inputs(), *session.get_outputs())]
    if found != claimed:
        raise ModelFileError(f"{name} is damaged: its metadata says {claimed}, its graph {found}")
    return metadata

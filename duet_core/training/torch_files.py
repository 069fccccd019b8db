"""Reading a PyTorch file safely, whether it is ours or the DUET authors'."""

import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from duet_core.errors import ModelFileError
from duet_core.files import PathLike, what_it_is

# Our checkpoints have this under the key "format".
FORMAT = "duet-export checkpoint"


def is_ours(content: object) -> bool:
    """Tell whether a PyTorch file's content is one of our checkpoints."""
    return isinstance(content, dict) and content.get("format") == FORMAT


def load_tensors(source: PathLike | bytes, name: str) -> Any:
    """Unpickle a PyTorch file onto the CPU, without running any code from it."""
    try:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read {name}: {error.strerror}") from error
    try:
        _check_archive(content)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch advises on pickle protocols.
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelFileError(_why_unreadable(content, name, error)) from error


def _check_archive(content: bytes) -> None:
    """Test a zip archive's checksums. PyTorch ignores them, and would take altered weights."""
    if not content.startswith(b"PK"):
        return
    if damaged_member := zipfile.ZipFile(io.BytesIO(content)).testzip():
        raise ValueError(f"wrong checksum for {damaged_member}")


def _why_unreadable(content: bytes, name: str, error: Exception) -> str:
    kind = what_it_is(content)
    if kind not in (None, "a checkpoint"):
        return f"{name} is {kind}, and this needs a checkpoint"
    needed_code = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and needed_code:
        return (
            f"{name} is a pickle that needs code to load ({needed_code[1]}), which is never run "
            "here. Where that code is trusted, save the weights alone: "
            "torch.save(model.state_dict(), 'weights.pt')"
        )
    return f"{name} is truncated, damaged or not a PyTorch file ({type(error).__name__})"

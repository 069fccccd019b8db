"""Tracing a rewritten module into an ONNX graph that takes any number of windows."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from duet_core.data.arrays import FORECAST, HISTORY, Floats
from duet_core.errors import ConfigError
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_export.tracing.eager import EagerModule, cause_of, computing_in, place_of
from duet_export.tracing.envelope import OPSET
from duet_export.tracing.optimiser import optimise
from duet_export.tracing.rewrites import Rewrites
from duet_export.tracing.survey import random_module

_RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)

# ONNX Runtime runs these, and TensorRT-RTX does not parse them.
_NOT_IN_TENSORRT = frozenset({"DFT", "STFT"})


class _Rewritten(nn.Module):
    """A module whose rewrites hold within its forward pass, and so not in the exporter's work."""

    def __init__(self, inner: nn.Module, rewrites: Rewrites) -> None:
        super().__init__()
        self.inner = inner
        self._rewrites = rewrites
        self.training = False

    def forward(self, history: Tensor) -> Tensor:
        with self._rewrites.applied():
            forecast: Tensor = self.inner(history)
        return forecast


def traced_graph(module: EagerModule, rewrites: Rewrites, history: Floats) -> onnx.GraphProto:
    """Return the module's graph, from `history` to `forecast`, in the module's own units.

    `history` has at least two raw windows, since a trace takes a batch of one for a constant.

    Raises:
        ConfigError: The module cannot be traced, or its graph draws random numbers.
    """
    example = module.module_input(history).float()
    with _quietly(), computing_in(torch.float32):
        program = _captured(_Rewritten(module.new_copy(), rewrites), example, module.name)
        model = _translated(program, module.name)
        optimise(model)
    # The exporter notes each node's stack trace, with the paths of the user's machine.
    ClearMetadataAndDocStringPass()(model)
    operators = {node.op_type for node in model.graph.all_nodes()}
    if drawing := operators & _RANDOM_OPERATORS:
        raise random_module(module.name, drawing)
    if unparsed := operators & _NOT_IN_TENSORRT:
        export_log.warning(
            "the graph keeps %s, which TensorRT-RTX cannot parse. Only transforms along one axis "
            "become products: torch.fft's rfft, irfft, fft and ifft",
            listing(sorted(unparsed)),
        )
    graph: onnx.GraphProto = onnx_ir.to_proto(model).graph
    for value in [*graph.value_info, *graph.initializer]:
        del value.metadata_props[:]
    return graph


def _captured(module: nn.Module, example: Tensor, name: str) -> torch.export.ExportedProgram:
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    try:
        return torch.export.export(module, (example,), dynamic_shapes=any_batch, strict=False)
    except GuardOnDataDependentSymNode as error:
        raise ConfigError(
            f"{name} cannot be traced: a branch, a loop or a shape depends on the values of a "
            f"tensor{place_of(error)}. A graph does the same steps for every window, so compute "
            "both sides, and choose with torch.where"
        ) from error
    except Exception as error:  # The exporter's errors share no other base.
        cause = cause_of(error)
        if "specialized it to be" in str(error):
            cause = (
                "its code fixes the size of the batch, as a loop over the windows does, or len() "
                "or int() of that size. Use history.shape[0], and whole tensors"
            )
        raise ConfigError(f"{name} cannot be traced: {cause}") from error


def _translated(program: torch.export.ExportedProgram, name: str) -> onnx_ir.Model:
    try:
        exported = torch.onnx.export(
            program,
            input_names=[HISTORY],
            output_names=[FORECAST],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        # The outer errors only say at which stage the exporter stopped.
        innermost: BaseException = error
        while innermost.__cause__ is not None:
            innermost = innermost.__cause__
        raise ConfigError(
            f"{name} cannot be traced, as it uses an operator that PyTorch cannot write as ONNX: "
            + cause_of(innermost)
        ) from error
    assert exported is not None
    return exported.model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back the exporter's warnings and its listings of graphs, which bury our one message."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield

"""The exporter's optimisations, less those that change what a graph computes.

By default, `torch.onnx.export` runs ONNX Script's optimiser. That removes `x + 0`, `x - 0`, `x * 1`
and `x / 1`, and takes any constant within 1e-8 of 0, or within 1e-5 of 1, for that number. So it
drops the usual guard in `1 / (x + 1e-10)`. In DUET, a channel's distance from itself is 0, its
inverse becomes infinite, and the whole channel mask is lost, with no error.

The rules here are named one by one, so that a later release adds none unseen.
"""

import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from duet_export.tracing.faster_forms import FASTER_FORMS

# Each of these moves or drops values, and none compares a float constant with a number.
_EXACT_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.dropout_inference_rule,
    rules.flatten_to_reshape_rule,
    rules.materialize_reshape_shape_rule,
    rules.no_op_cast_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.no_op_expand_rule,
    rules.no_op_static_scatter_nd_rule,
    rules.no_op_transpose_rule,
    rules.reshape_reshape_rule,
    rules.squeeze_reshape_1d_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)

# Folding makes new matches for the rules, and they for it. A fourth round seldom finds any.
_ROUNDS = 3


def optimise(model: onnx_ir.Model) -> None:
    """Simplify a traced model in place. Runtimes fuse its operators themselves, as they load it."""
    passes.InlinePass()(model)
    for _ in range(_ROUNDS):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, [*FASTER_FORMS, *_EXACT_RULES])
    tidying = onnx_ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )
    tidying(model)

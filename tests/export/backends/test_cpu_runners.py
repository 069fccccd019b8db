import pytest

from duet_export import ModelFileError
from duet_export.backends.onnx_cpu import OnnxCpuRunner
from duet_export.backends.pytorch import EagerRunner
from duet_export.backends.registry import open_model
from duet_export.formats.signature import Signature
from tests.export.backends.runner_contract import TOY, check_model, check_toy_runner, toy, toy_onnx


@pytest.mark.parametrize(("kind", "threads"), [("pt", None), ("onnx", 1), ("onnx", 3)])
@pytest.mark.parametrize("head", ["trained", "seasonal"])
def test_a_model_meets_the_contract(head, kind, threads, request):
    files = request.getfixturevalue(head)
    check_model(open_model(getattr(files, kind), threads=threads), files.checkpoint)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EagerRunner(lambda inputs: toy(**inputs), TOY, chunk=4),
        lambda: OnnxCpuRunner(toy_onnx(), TOY, threads=1, chunk=4),
        lambda: OnnxCpuRunner(toy_onnx(), TOY, threads=3, chunk=4, work=10**6),
        lambda: OnnxCpuRunner(toy_onnx(), TOY, threads=3, chunk=4, work=10**9),
    ],
)
def test_two_inputs_and_two_outputs_meet_the_contract(make):
    check_toy_runner(make())


def test_a_graph_with_other_tensors_than_its_signature_is_refused():
    with pytest.raises(ModelFileError, match="its metadata says"):
        OnnxCpuRunner(toy_onnx(), Signature(TOY.inputs, {"product": (3, 5)}), threads=1, chunk=4)

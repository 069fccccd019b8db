from types import SimpleNamespace

import pytest
import torch

import duet_export
from tests.export.tracing.forecasters import ChangedDuet, DLinear, ITransformer, with_four_arguments
from tests.export.tracing.support import CHANNELS, HORIZON, LOOKBACK, SIZES, state_of, table


def _exported(folder, make, **keywords):
    """Trace a module once, and keep the state of everything from before and after that."""
    torch.manual_seed(0)
    module = make()
    path = folder / "model.onnx"
    before = state_of(module)
    report = duet_export.export_module(module, path, data=table(), **SIZES, **keywords)
    return SimpleNamespace(
        module=module,
        call=keywords.get("call"),
        path=path,
        report=report,
        before=before,
        after=state_of(module),
    )


@pytest.fixture(scope="session")
def duet(tmp_path_factory):
    def make():
        module = ChangedDuet(LOOKBACK, HORIZON, CHANNELS)
        # As after training, it is in training mode, and RevIN holds tensors of a live graph.
        module(torch.randn(2, LOOKBACK, CHANNELS, requires_grad=True))
        return module

    return _exported(tmp_path_factory.mktemp("duet"), make, level=80)


@pytest.fixture(scope="session")
def dlinear(tmp_path_factory):
    return _exported(tmp_path_factory.mktemp("dlinear"), lambda: DLinear(LOOKBACK, HORIZON))


@pytest.fixture(scope="session")
def itransformer(tmp_path_factory):
    return _exported(
        tmp_path_factory.mktemp("itransformer"),
        lambda: ITransformer(LOOKBACK, HORIZON),
        call=with_four_arguments,
        scaler=False,
    )

"""Each rewrite computes what it replaces."""

import pytest
import torch

from duet_export.tracing.decisions import Decisions
from duet_export.tracing.rewrites import FOURIER_TRANSFORMS, Rewrites
from tests.export.tracing.forecasters import SparseDispatcher


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("transform", FOURIER_TRANSFORMS, ids=lambda function: function.__name__)
@pytest.mark.parametrize(
    "keywords", [{}, {"dim": 1}, {"n": 5, "norm": "ortho"}, {"n": 16, "dim": 1, "norm": "forward"}]
)
def test_a_transform_as_a_product(transform, keywords):
    inputs = [normal(2, 9, 8)]
    if transform is not torch.fft.rfft:
        inputs.append(normal(2, 9, 8, dtype=torch.complex128).conj())
    for values in inputs:
        with Rewrites().applied():
            actual = transform(values, **keywords)
        torch.testing.assert_close(actual, transform(values, **keywords), rtol=0, atol=1e-12)


def test_the_likeliest_outcome_is_the_samplers_commonest():
    logits = torch.tensor([[0.0, 2.0], [1.0, 0.0], [-1.0, 0.5]])
    torch.manual_seed(0)
    draws = torch.nn.functional.gumbel_softmax(logits.expand(2000, 3, 2), hard=True, dim=1)
    with Rewrites().applied():
        hard = torch.nn.functional.gumbel_softmax(logits, hard=True, dim=0)
        soft = torch.nn.functional.gumbel_softmax(logits, 0.5)
    assert hard.tolist() == [[0, 1], [1, 0], [0, 0]]
    assert torch.equal(draws.mean(0).argmax(0), hard.argmax(0))
    torch.testing.assert_close(soft, torch.softmax(2 * logits, -1))


def test_an_expert_that_is_not_chosen_cannot_spoil_a_row():
    gates = torch.tensor([[1.0, 0.0], [0.25, 0.75]])
    rows = torch.tensor([[-1.0], [4.0]])

    def mixture():
        dispatcher = SparseDispatcher(2, gates)
        first, second = dispatcher.dispatch(rows)
        return dispatcher.combine([2 * first, second.sqrt()])

    with Rewrites(dispatchers=(SparseDispatcher,)).applied():
        dense = mixture()
    assert dense.tolist() == mixture().tolist() == [[-2.0], [3.5]]


def test_near_ties_are_listed_and_can_be_swapped():
    scores = torch.tensor([[0.5, 0.2, 0.3], [0.4, 0.4001, 0.1]])
    with Decisions() as decisions:
        assert scores.topk(1).indices.tolist() == [[0], [1]]
    (tie,) = decisions.near_ties
    with Decisions([tie]):
        values, chosen = torch.topk(scores, 1, dim=1)
    assert chosen.tolist() == [[0], [0]]
    assert torch.equal(values, scores[:, :1])

import numpy as np
import pytest
import torch

from duet_core.model.constants import DISTANCE_FLOOR
from duet_core.model.duet import Overrides
from duet_core.model.mask import sample_mask
from duet_core.training.authors import our_key
from duet_core.training.losses import POINT_LOSSES
from tests.support import (
    CASES,
    assert_parity,
    case_folder,
    forecast,
    histories,
    load_case,
    random_checkpoint,
    scaled_input,
)


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("floor", [0, DISTANCE_FLOOR])
def test_matches_the_authors_in_float64(case, reference, floor):
    checkpoint, expected = load_case(case)
    model = checkpoint.module(reference).double()
    model.mask.floor = floor
    with torch.no_grad():
        output = model(scaled_input(model, checkpoint.scaler, expected["history"]))
    actual = checkpoint.scaler.unscale(output.forecast.numpy())
    np.testing.assert_allclose(actual, expected["forecast"], rtol=0, atol=1e-10)
    np.testing.assert_allclose(output.routing.gates, expected["gates"], rtol=0, atol=1e-12)
    if "keep_probability" in expected:
        probability, theirs = output.keep_probability, expected["keep_probability"]
        np.testing.assert_array_equal(probability > 0.5, theirs > 0.5)
        if not floor:  # the authors' own rule
            np.testing.assert_allclose(probability, theirs, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_matches_the_authors_in_float32(case):
    checkpoint, expected = load_case(case)
    actual = forecast(checkpoint.module(), checkpoint.scaler, expected["history"])
    assert_parity(actual, expected["forecast"], checkpoint.scaler)


@pytest.mark.parametrize("reference", [True, False])
@pytest.mark.parametrize("case", ["toy", "one_head_odd_lookback"])
def test_a_training_step_matches_in_losses_and_gradients(case, reference):
    step = {k: torch.from_numpy(v) for k, v in np.load(case_folder(case) / "train.npz").items()}
    model = load_case(case)[0].module(reference).double().train()
    output = model(
        step["history"].double(), given=Overrides(step["router_noise"], step["gumbel_noise"])
    )
    task = POINT_LOSSES["huber"](output.forecast, step["target"]).mean()
    (task + output.routing.balance_loss).backward()

    close = {"rtol": 1e-8, "atol": 1e-11}
    torch.testing.assert_close(output.forecast, step["forecast"], **close)
    torch.testing.assert_close(task, step["task_loss"], **close)
    torch.testing.assert_close(output.routing.balance_loss, step["balance_loss"], **close)
    expected = {our_key(k[5:]): v for k, v in step.items() if k.startswith("grad/")}
    actual = {k: p.grad for k, p in model.named_parameters() if p.grad is not None}
    # An idle expert has no gradient under sparse dispatch, and one of zero under dense.
    idle = actual.keys() - expected.keys()
    assert not (reference and idle)
    assert not any(actual[key].any() for key in idle)
    for key, gradient in expected.items():
        torch.testing.assert_close(actual[key], gradient.view_as(actual[key]), **close)


def test_the_floor_acts_at_inference_and_not_in_training():
    mask = random_checkpoint().module(reference=True).double().mask
    series = torch.randn(1, 1, 24, dtype=torch.float64) * (
        1 + torch.tensor([[0], [1e-7], [3e-6]]).double()
    )
    series = 100 * series
    assert (mask(series) > 0.5).all()
    assert (mask.train()(series) > 0.5)[0, 0].tolist() == [True, True, False]


def test_fast_distances_give_the_reference_gradient_at_exact_copies():
    checkpoint = random_checkpoint(channels=5)
    series = torch.randn(2, 5, 24, dtype=torch.float64)[:, [0, 0, 1, 2, 3]]
    gradients = []
    for reference in (True, False):
        mask = checkpoint.module(reference).double().mask
        mask(series).sum().backward()
        gradients.append(mask.metric.grad)
    torch.testing.assert_close(*gradients)


def test_evaluation_is_deterministic_and_ties_go_to_the_lowest_experts():
    checkpoint = random_checkpoint(experts=5, top_k=2)
    model = checkpoint.module()
    history = torch.from_numpy(histories(checkpoint, 3))
    assert torch.equal(model(history).forecast, model(history).forecast)
    chosen = model(torch.zeros(1, 24, 4)).routing.chosen
    assert chosen.tolist() == [[True, True, False, False, False]] * 4


def test_the_sampler_keeps_a_pair_as_often_as_gumbel_softmax_would():
    torch.manual_seed(0)
    p = torch.tensor([0.1, 0.5, 0.8])
    kept = sample_mask(p.expand(50_000, 3)).mean(0)
    torch.testing.assert_close(kept, p**2 / (p**2 + (1 - p) ** 2), rtol=0, atol=0.01)


def test_mixed_precision_leaves_the_step_functions_in_float32():
    checkpoint = random_checkpoint()
    model, history = checkpoint.module(), torch.from_numpy(histories(checkpoint, 4))
    plain = model(history)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(history)
    assert torch.equal(mixed.routing.gates, plain.routing.gates)
    assert torch.equal(mixed.keep_probability, plain.keep_probability)
    assert 0 < (mixed.forecast - plain.forecast).abs().max() < 0.1

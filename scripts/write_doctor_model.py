"""Write the model that `duet-export doctor` exports: python scripts/write_doctor_model.py

Run this after a change to the model's function or to the names of its weights. New pretrained
weights alone do not call for it, since the file has its own copy.
"""

from dataclasses import replace

import torch
from msgspec.structs import replace as replace_fields

from duet_core import Checkpoint, train
from duet_core.training.checkpoint import random_model
from duet_export.reference.self_test import describe
from duet_export.workflows.doctor_model import save_doctor_model
from duet_export.workflows.sample import known_sample, sample_table

# Two months of hours are enough for the regression to find the known values' effects.
ROWS = 1500

SMALL_BODY = {"experts": 4, "top_k": 2, "width": 16, "ff_width": 16, "router_width": 16}

# Some layers start at zero, and would hide a backend's mistakes. Noise of this size shows them.
NOISE = 0.02

# The network reads known numbers up to this many standard deviations from their mean.
KNOWN_BOUND = 4.0


def untrained_model() -> Checkpoint:
    """Return the pretrained head, for several channels and every kind of known value."""
    park, _ = known_sample(ROWS)
    table = park.drop(columns="holiday").join(sample_table(ROWS)[["load", "price"]])
    known = ["temperature", "weather"]
    return train(table, horizon=24, lookback=168, known=known, calendar=True, epochs=0)


def with_every_block(model: Checkpoint) -> Checkpoint:
    """Add DUET's body and the known values' network, with random weights.

    Training would drop either one if it did not help, and a backend must meet every operator.
    """
    head_config = replace_fields(model.config.head_config, known_network=True)
    config = replace_fields(model.config, body=True, head_config=head_config, **SMALL_BODY)
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: weight + NOISE * torch.randn(weight.shape, generator=generator)
        for name, weight in random_model(config).state_dict().items()
    }
    weights["known.low"].fill_(-KNOWN_BOUND)
    weights["known.high"].fill_(KNOWN_BOUND)
    for name, weight in model.weights.items():
        # A model without a body has only a stub of the router.
        if not name.startswith("router."):
            weights[name] = weight
    return replace(model, config=config, weights=weights)


def main() -> None:
    model = with_every_block(untrained_model())
    weights = {name: tensor.numpy() for name, tensor in model.weights.items()}
    path = save_doctor_model(weights, describe(model))
    print(f"wrote {path} ({path.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()

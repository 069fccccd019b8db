"""Write the model that `duet-export doctor` exports: python scripts/write_doctor_model.py

Run this after a change to the model's blocks or to the names of its weights. New pretrained
weights alone do not call for it, since the file has its own copy.
"""

from duet_core import train
from duet_export.reference.self_test import describe
from duet_export.workflows.doctor_model import save_doctor_model
from duet_export.workflows.sample import known_sample, sample_table

ROWS = 1500


def main() -> None:
    """Train a small model that has every block, so that a backend meets every operator."""
    park, _ = known_sample(ROWS)
    table = park.join(sample_table(ROWS)[["load", "price"]])
    checkpoint = train(
        table,
        horizon=24,
        lookback=168,
        known=["temperature", "weather"],
        exclude=["holiday"],
        calendar=True,
        body=True,
        width=16,
        ff_width=16,
        router_width=16,
        layers=1,
        epochs=2,
    )
    weights = {name: tensor.numpy() for name, tensor in checkpoint.weights.items()}
    path = save_doctor_model(weights, describe(checkpoint))
    print(f"wrote {path} ({path.stat().st_size:,} bytes)")


if __name__ == "__main__":
    main()

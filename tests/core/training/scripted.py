"""Validation losses that a test dictates."""

import numpy as np

from duet_core.training.job import Job
from duet_core.training.validation import Losses


def script_validation(monkeypatch, losses):
    """Make each validation of an epoch give the next of `losses`, in every window."""
    losses = iter(losses)

    def validate(_job, validator, _model):
        count = len(validator.windows)
        return Losses(np.full(count, next(losses)), count, validator.windows)

    monkeypatch.setattr(Job, "_validate", validate)

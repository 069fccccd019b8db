"""Training a model with PyTorch, and the checkpoints that hold one.

`run.py` takes a table to a checkpoint. Each model in it is a `Job`, whose `Trainer` takes steps on
`Batches` to lower an `Objective`, and whose `Validator` picks the epoch to keep.
"""

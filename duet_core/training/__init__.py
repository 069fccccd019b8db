"""A training run, its steps, and the checkpoints that it reads and writes."""

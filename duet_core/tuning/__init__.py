"""Finding a model within a time limit: a few candidates are trained, and the best is kept."""

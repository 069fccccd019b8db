"""Fitting a model's intervals or quantiles to recent rows, where it is served."""

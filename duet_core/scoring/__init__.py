"""This package scores any forecaster on a table's windows. It never imports PyTorch.

A backtest starts at `backtest.py`, which picks the windows, and `leakage.py`, which knows the rows
that a model has seen. The `Scorer` then runs each `Predictor` over them, and `paired.py` tells
whether one is really better than another. `calibration.py` fits bands to held-out errors,
`seasons.py` chooses a table's season, and `ranges.py` warns of values unlike those of training.
"""

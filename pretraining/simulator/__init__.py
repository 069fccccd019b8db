"""Simulated series. What the head knows of time series, it knows from this package.

A family is one kind of real series. Each is built from parts of random strength, and many parts
are absent from any one series. No real series is read.

The numbers in a family are priors, and not thresholds. Each range was set by judgement, wide enough
to hold the real series of that kind, and no forecast depends on its exact ends.
"""

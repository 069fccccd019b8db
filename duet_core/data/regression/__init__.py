"""The regression of each channel on the known values, over a table's whole history.

A model stores its result, and each window's own regression shrinks towards it.
"""

from duet_core.data.regression.choice import MAX_COLUMNS, StoredRegression, fit_regression

__all__ = ["MAX_COLUMNS", "StoredRegression", "fit_regression"]

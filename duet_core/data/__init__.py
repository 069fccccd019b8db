"""Windows, splits, scalers, intervals and scores, in NumPy alone."""

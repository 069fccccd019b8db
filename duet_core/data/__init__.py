"""Windows, splits, scalers, bands and known values, in NumPy alone."""

"""The third stage of reading finds the time, the entities, the channels and the known values."""

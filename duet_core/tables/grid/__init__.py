"""The last stage of reading lays the rows on a regular time grid, where every gap shows."""

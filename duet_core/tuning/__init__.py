"""This package finds a model without settings, by distilling a blend of candidates."""

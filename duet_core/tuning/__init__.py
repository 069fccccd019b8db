"""This package finds a model without settings, by distilling an ensemble of candidates."""

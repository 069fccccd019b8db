"""This package scores any forecaster on a table's windows. It never imports PyTorch."""

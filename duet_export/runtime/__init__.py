"""Forecasting arrays and tables with a loaded model."""

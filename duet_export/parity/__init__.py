"""The gates, which a model must pass before it is written. They know no backend."""

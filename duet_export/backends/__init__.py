"""The backends that run a model's file. `registry.open_model` picks among them."""

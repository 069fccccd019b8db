"""One runner a file. `registry.open_model` picks among them."""

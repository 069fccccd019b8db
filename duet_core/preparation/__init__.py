"""All that comes before a model's first training step. It needs no PyTorch.

A call is parsed into a `Request`, its table is read into a `Dataset` and measured into
`TableFacts`, and `choose_settings` turns those into the two configs. `untrained_model` runs these
steps, and adds the pretrained weights.
"""

"""Running exported models. Only the runner for checkpoints imports torch; nothing imports onnx."""

"""What a model should compute: the float64 oracle, probes and the making of a self-test."""

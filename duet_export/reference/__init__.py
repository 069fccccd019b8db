"""What a model should compute: the float64 oracle, synthetic windows, and a file's self-test."""

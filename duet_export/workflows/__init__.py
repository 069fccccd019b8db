"""One operation a file. Each returns a typed report."""

"""This package holds the CUDA and TensorRT plumbing that the GPU backends share."""

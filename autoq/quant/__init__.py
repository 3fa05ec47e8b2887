"""Observers, layers and kernels; building, saving and loading a quantized model."""

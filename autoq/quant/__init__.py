"""Choices, observers, layers and kernels, and the builder of quantized models."""

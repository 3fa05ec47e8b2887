"""Integer kernels."""

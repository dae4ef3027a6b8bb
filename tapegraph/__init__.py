"""Gradients for NumPy and CuPy code and for your own CUDA kernels, on a tape that you can look at."""

__version__ = "0.1.0"

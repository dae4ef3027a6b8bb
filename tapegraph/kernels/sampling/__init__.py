"""Kernels that interpolate images, and that differentiate their filters."""

"""Arrays in, arrays out. This is the only layer that chooses between NumPy and CuPy."""

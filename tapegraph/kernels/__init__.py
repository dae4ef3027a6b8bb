"""Hand-written kernels and their NumPy twins, by family. They take and give arrays, not tensors."""

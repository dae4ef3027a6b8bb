"""`tg.differentiable`: makes NumPy, CuPy, SciPy and `math` mean our namespaces in a user's code."""

"""Generates kernels from array programs. There are two paths, which share `Symbol` and `Program`.

A plain op, a backward rule or `fuse` runs one elementwise program, in a kernel that takes any size:

    pointwise -> symbols -> programs -> fused, with layouts and fused_source

`compile` defers a whole step, and writes kernels for its exact shapes:

    lazy, memory -> values, indices -> trace -> schedule -> cuda_source and launching, or cpu/
"""

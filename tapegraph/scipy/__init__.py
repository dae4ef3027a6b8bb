"""SciPy's names and arguments, on tensors. What is not differentiated runs in SciPy if nothing is tracked."""

import importlib
from typing import Any

SUBPACKAGES = "fft", "integrate", "linalg", "ndimage", "signal", "sparse", "spatial", "special", "stats"


def __getattr__(name: str) -> Any:
    if name in SUBPACKAGES:  # each is loaded when it is first used, as in SciPy
        return importlib.import_module(f"{__name__}.{name}")
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("scipy"), name)

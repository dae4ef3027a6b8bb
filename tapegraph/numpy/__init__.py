"""NumPy's names and arguments, on tensors: `import tapegraph.numpy as np`. It is their array API namespace.

This folder also sends NumPy's own functions, called on tensors, to our ops (protocols.py).
"""

import importlib
from typing import Any

from tapegraph.numpy import names
from tapegraph.numpy import protocols as protocols

__array_api_version__ = "2023.12"


def __getattr__(name: str) -> Any:
    if name in ("fft", "linalg", "random"):
        return importlib.import_module(f"{__name__}.{name}")
    return names.find(name)

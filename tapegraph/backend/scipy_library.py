"""SciPy's functions for host arrays, and their namesakes in `cupyx.scipy` for a GPU's."""

import importlib
from typing import Any

from tapegraph.backend import devices
from tapegraph.backend.devices import CPU
from tapegraph.utils.trees import leaves_of, map_leaves


def call(name: str, *args: Any, **options: Any) -> Any:
    """Call a function such as "special.erfc" on raw arrays, on their device."""
    module, _, function = name.rpartition(".")
    library = "scipy" if _device_of(args) == CPU else "cupyx.scipy"
    return getattr(importlib.import_module(f"{library}.{module}"), function)(*args, **options)


def call_on_host(name: str, *args: Any, **options: Any) -> Any:
    """Like `call`, for a function that CuPy lacks. GPU arrays go to the host, and the results come back."""
    device = _device_of(args)
    args = map_leaves(lambda x: devices.to_host(x) if devices.is_gpu_array(x) else x, args)
    found = call(name, *args, **options)
    return map_leaves(lambda y: devices.to_device(y[...], device) if hasattr(y, "dtype") else y, found)


def _device_of(args: Any) -> str:
    return next((devices.device_of(x) for x in leaves_of(args) if devices.is_gpu_array(x)), CPU)

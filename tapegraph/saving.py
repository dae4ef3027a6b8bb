"""`save` and `load`: a tree of tensors and plain values in one safetensors file. See docs/saving.md."""

import json
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tapegraph.engine.create import checked_dtype
from tapegraph.engine.errors import named
from tapegraph.engine.tensor import LEAF, Tensor
from tapegraph.files import write_atomically
from tapegraph.kernels import devices, dtypes
from tapegraph.kernels.elementwise import joined, parts
from tapegraph.nn.module import Parameter

_VERSION = 1
_METADATA_KEY = "tapegraph"
_DEEPEST = 100
_DICTS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_DTYPES = {"BOOL": dtypes.bool_, "BF16": dtypes.bfloat16, "C64": dtypes.complex64} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.SUPPORTED if dtype.kind in "iuf"
}


@named
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write nested dicts, lists and tuples of tensors, arrays, numbers, strings and None.

    The file is replaced atomically. A tensor that appears twice is stored once, and loads as one tensor.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path first and then what to save, got {type(path).__name__} first")
    encoder = _Encoder()
    metadata = {_METADATA_KEY: json.dumps({"version": _VERSION, "tree": encoder.encode(tree, ())})}
    specs = {
        name: safetensors.TensorSpec(
            dtype=a.dtype.name, shape=list(a.shape), data_ptr=a.ctypes.data, data_len=a.nbytes
        )
        for name, a in encoder.arrays.items()
    }

    def write(file: Path) -> None:
        try:
            safetensors.serialize_file(specs, file, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None

    write_atomically(path, write)


@named
def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    """What `save` wrote, or a dict of tensors from any other safetensors file. Tensors go to `device`."""
    device = devices.resolve(device)
    name = os.fspath(path)
    content = Path(name).read_bytes()
    try:
        entries = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        is_pickle = content.startswith((b"PK", b"\x80"))
        hint = "; it looks like a pickle or zip file, which load never reads" * is_pickle
        raise ValueError(f"{name!r} is not a whole safetensors file ({error}){hint}") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    del content
    decoder = _Decoder({key: _array(key, entries[key]) for key in header if key in entries}, device)
    text = (header.get("__metadata__") or {}).get(_METADATA_KEY)
    if text is None:
        return {key: decoder.decode({"type": "Tensor", "entry": key}) for key in decoder.arrays}
    try:
        description = json.loads(text)
        if description["version"] <= _VERSION:
            return decoder.decode(description["tree"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} has a damaged description of its contents ({error!r})") from None
    raise ValueError(
        f"{name!r} has format {description['version']}, newer than {_VERSION}; upgrade tapegraph"
    )


class _Encoder:
    """Splits a tree into a description, which JSON can hold, and named host arrays."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray[Any, Any]] = {}
        self._nodes: dict[int, Any] = {}

    def encode(self, value: Any, path: tuple[str | int, ...]) -> Any:
        kind = type(value)
        where = "".join(f"[{key!r}]" for key in path[:10]) or "the top"
        if len(path) > _DEEPEST:
            raise ValueError(f"expected at most {_DEEPEST} levels of nesting; does {where} contain itself?")
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is complex:
            return {"type": "complex", "items": [value.real, value.imag]}
        if kind in _SEQUENCES.values():
            return {
                "type": kind.__name__,
                "items": [self.encode(each, (*path, i)) for i, each in enumerate(value)],
            }
        if kind in _DICTS.values():
            if bad := [key for key in value if type(key) not in (str, int)]:
                raise TypeError(f"expected string or integer keys at {where}, got {bad[0]!r}")
            return {
                "type": kind.__name__,
                "items": [[key, self.encode(each, (*path, key))] for key, each in value.items()],
            }
        if not (isinstance(value, Tensor | np.generic) or devices.is_array(value)):
            hint = "; save its state_dict()" * hasattr(value, "state_dict")
            raise TypeError(
                f"expected dicts, lists, tuples, tensors, arrays, numbers, strings or None, "
                f"got {kind.__name__} at {where}{hint}"
            )
        if id(value) not in self._nodes:
            try:
                self._nodes[id(value)] = self._leaf(value, path)
            except TypeError as error:
                raise TypeError(f"{error} at {where}") from None
        return self._nodes[id(value)]

    def _leaf(self, value: Any, path: tuple[str | int, ...]) -> dict[str, Any]:
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.arrays or name == "__metadata__":
            name += "_"
        array = value._array if isinstance(value, Tensor) else value
        host = np.asarray(array) if isinstance(array, np.generic) else devices.to_host(array)
        host = np.asarray(host, checked_dtype(host), order="C")  # safetensors ignores strides
        node: dict[str, Any] = {"entry": name}
        if host.dtype == dtypes.complex128:  # which safetensors lacks
            host, node["pairs"] = parts(host), True
        self.arrays[name] = host
        if isinstance(value, Tensor):
            kind = "Parameter" if isinstance(value, Parameter) else "Tensor"
            return {"type": kind, **node, "requires_grad": value._kind == LEAF, "name": value.name}
        kind = (
            "scalar" if isinstance(value, np.generic) else "cupy" if devices.is_gpu_array(value) else "numpy"
        )
        return {"type": kind, **node}


class _Decoder:
    def __init__(self, arrays: dict[str, np.ndarray[Any, Any]], device: str) -> None:
        self.arrays, self._device = arrays, device
        self._leaves: dict[str, Any] = {}

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        kind = node["type"]
        if kind == "complex":
            return complex(*node["items"])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.decode, node["items"]))
        if kind in _DICTS:
            return _DICTS[kind]((key, self.decode(each)) for key, each in node["items"])
        if node["entry"] not in self._leaves:
            self._leaves[node["entry"]] = self._leaf(kind, self.arrays[node["entry"]], node)
        return self._leaves[node["entry"]]

    def _leaf(self, kind: str, array: np.ndarray[Any, Any], node: dict[str, Any]) -> Any:
        if node.get("pairs"):
            if array.dtype != dtypes.float64 or array.shape[-1:] != (2,):
                raise ValueError(f"expected pairs of float64, got {array.dtype} of shape {array.shape}")
            array = joined(array)
        if kind in ("numpy", "scalar"):
            return array if kind == "numpy" else array[()]
        moved = devices.to_device(array, self._device)
        if kind == "cupy":
            return moved
        x = {"Tensor": Tensor(moved), "Parameter": Parameter(Tensor(moved), False)}[kind]
        x.requires_grad, x.name = node.get("requires_grad", False), node.get("name")
        return x


def _array(name: str, entry: dict[str, Any]) -> np.ndarray[Any, Any]:
    if entry["dtype"] not in _DTYPES:
        raise TypeError(
            f"expected entries of type {', '.join(sorted(_DTYPES))}, got {entry['dtype']} for {name!r}"
        )
    return np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"])

"""A tree as named arrays and a description in JSON, with checksums for both. docs/saving.md has the format.

Files of every released version must stay readable: tests/saved has one of each.
"""

import json
import re
import reprlib
import zlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.elementwise import joined, parts
from tapegraph.engine.create import checked_dtype
from tapegraph.engine.node import LEAF, new_key
from tapegraph.engine.tensor import Tensor
from tapegraph.nn import snapshots
from tapegraph.nn.module import Parameter
from tapegraph.pytorch import casts, ported
from tapegraph.saving.container import Host, Reader, checksum

_VERSION = 1
_KEY = "tapegraph"  # the only one: safetensors writes several in any order, so equal files would differ
_START = re.compile(r'\{"crc32": (\d{1,10}), (?="version": )')
_DEEPEST = 100
_DICTS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}

_Path = tuple[str | int, ...]


def encode(tree: Any) -> tuple[dict[str, Host], dict[str, str], Callable[[dict[str, int]], None]]:
    """Return a file's arrays, its metadata, and the check that `container.write` makes of the result."""
    encoder = _Encoder()
    rest = json.dumps({"version": _VERSION, "tree": encoder.encode(tree, ())}).removeprefix("{")
    return encoder.arrays, {_KEY: f'{{"crc32": {zlib.crc32(rest.encode())}, {rest}'}, encoder.check_unchanged


def is_in(metadata: dict[str, str]) -> bool:
    """Return whether the metadata holds our description, under any key, since the key may be damaged."""
    return _KEY in metadata or any(map(_START.match, metadata.values()))


def decode(file: Reader, device: str) -> Any:
    text = file.metadata.get(_KEY, "")
    start = _START.match(text)
    try:
        description = json.loads(text)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        raise file.damaged(f"its description is not JSON: {error}") from None
    match description:
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(
                f"{file.name!r} is from a newer tapegraph: it has format {version}, and this one reads "
                f"up to {_VERSION}. Upgrade tapegraph"
            )
        case {"version": 1, "tree": tree} if start and int(start[1]) == zlib.crc32(
            text[start.end() :].encode()
        ):
            return _Decoder(file, device).decode(tree, 0)
    raise file.damaged("its description fails its checksum")


def _too_deep(file: Reader) -> ValueError:
    return ValueError(f"{file.name!r} has more than {_DEEPEST} levels of nesting, which is the limit")


def _where(path: _Path) -> str:
    return "".join(f"[{key!r}]" for key in path[:10]) or "the top"


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Host] = {}
        self._start = new_key()
        self._leaves: dict[int, tuple[Any, _Path, dict[str, Any]]] = {}  # by id: a value, its place, its node

    def check_unchanged(self, written: dict[str, int]) -> None:
        """Raise if the checksums that were written, or a tensor's version, show a write since the start.

        The first would make a file that does not load, and the second one that mixes two training steps.
        """
        for value, path, node in self._leaves.values():
            is_written = isinstance(value, Tensor) and snapshots.is_written_since(self._start, value)
            if is_written or written[node["entry"]] != node["crc32"]:
                raise RuntimeError(
                    f"the values at {_where(path)} changed while they were being saved, so the file was "
                    f"left as it was. {snapshots.REMEDY}"
                )

    def encode(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if len(path) > _DEEPEST:
            raise ValueError(
                f"expected at most {_DEEPEST} levels of nesting; does {_where(path)} contain itself?"
            )
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (ported.Size, casts.device):  # what ported code gets for `x.size` and `x.device`
            return kind.__mro__[1](value)
        if kind is complex:
            return {"type": "complex", "items": [value.real, value.imag]}
        if kind in _SEQUENCES.values():
            return {
                "type": kind.__name__,
                "items": [self.encode(each, (*path, i)) for i, each in enumerate(value)],
            }
        if kind in _DICTS.values():
            if bad := [key for key in value if type(key) not in (str, int)]:
                raise TypeError(f"expected string or integer keys at {_where(path)}, got {bad[0]!r}")
            return {
                "type": kind.__name__,
                "items": [[key, self.encode(each, (*path, key))] for key, each in value.items()],
            }
        if not (isinstance(value, Tensor | np.generic) or devices.is_array(value)):
            hint = "; save its state_dict()" * hasattr(value, "state_dict")
            raise TypeError(
                f"expected dicts, lists, tuples, tensors, arrays, numbers, strings or None, "
                f"got {kind.__name__} at {_where(path)}{hint}"
            )
        if kind.__name__ == "MaskedArray":
            raise TypeError(f"the array at {_where(path)} would lose its mask; save its data and its mask")
        if id(value) not in self._leaves:
            try:
                self._leaves[id(value)] = value, path, self._leaf(value, path)
            except TypeError as error:
                raise TypeError(f"{error} at {_where(path)}") from None
        return self._leaves[id(value)][-1]

    def _leaf(self, value: Any, path: _Path) -> dict[str, Any]:
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.arrays or name == "__metadata__":
            name += "_"
        array = value._array if isinstance(value, Tensor) else value
        host = np.asarray(array) if isinstance(array, np.generic) else devices.to_host(array)
        host = np.asarray(host, checked_dtype(host), order="C")
        node: dict[str, Any] = {"entry": name}
        if host.dtype == dtypes.complex128:  # which safetensors lacks
            host, node["pairs"] = parts(host), True
        self.arrays[name], node["crc32"] = host, checksum(host)
        if isinstance(value, Tensor):
            kind = "Parameter" if isinstance(value, Parameter) else "Tensor"
            return {"type": kind, **node, "requires_grad": value._kind == LEAF, "name": value.name}
        kind = (
            "scalar" if isinstance(value, np.generic) else "cupy" if devices.is_gpu_array(value) else "numpy"
        )
        return {"type": kind, **node}


class _Decoder:
    """Each entry is read once, however often it is named, so the result is no larger than the file."""

    def __init__(self, file: Reader, device: str) -> None:
        self._file, self._device, self._entries = file, device, set(file.names)
        self._leaves: dict[str, Any] = {}

    def decode(self, node: Any, depth: int) -> Any:
        if depth > _DEEPEST:
            raise _too_deep(self._file)
        match node:
            case None | int() | float() | str():
                return node
            case {"type": "complex", "items": [float(real), float(imaginary)]}:
                return complex(real, imaginary)
            case {"type": str(kind), "items": list(items)} if kind in _SEQUENCES:
                return _SEQUENCES[kind]([self.decode(each, depth + 1) for each in items])
            case {"type": str(kind), "items": list(items)} if kind in _DICTS and all(map(_is_pair, items)):
                return _DICTS[kind]([(key, self.decode(each, depth + 1)) for key, each in items])
            case {"entry": str(entry)} if entry in self._entries:
                if entry not in self._leaves:
                    self._leaves[entry] = self._leaf(self._array(entry, node), node)
                return self._leaves[entry]
        raise self._unknown(node)

    def _array(self, entry: str, node: dict[str, Any]) -> Host:
        array = self._file.read(entry)
        if checksum(array) != node.get("crc32"):
            raise self._file.damaged(
                f"{entry!r} fails its checksum; safetensors.numpy.load_file reads the entries as they are"
            )
        if not node.get("pairs"):
            return array
        if array.dtype != dtypes.float64 or array.shape[-1:] != (2,):
            raise self._unknown(node)
        return joined(array)  # type: ignore[no-any-return]

    def _leaf(self, array: Host, node: dict[str, Any]) -> Any:
        match node:
            case {"type": "numpy"}:
                return array
            case {"type": "scalar"} if not array.ndim:
                return array[()]
            case {"type": "cupy"}:
                return devices.to_device(array, self._device)
            case {"type": "Tensor" | "Parameter", "requires_grad": bool(is_leaf), "name": str() | None} if (
                array.dtype in dtypes.INEXACT or not is_leaf
            ):
                x = Tensor(devices.to_device(array, self._device))
                x.requires_grad, x.name = is_leaf, node["name"]
                return x if node["type"] == "Tensor" else Parameter(x, is_leaf)
        raise self._unknown(node)

    def _unknown(self, node: Any) -> ValueError:
        return self._file.damaged(f"its description cannot be followed at {reprlib.repr(node)}")


def _is_pair(item: Any) -> bool:
    return type(item) is list and len(item) == 2 and type(item[0]) in (str, int)

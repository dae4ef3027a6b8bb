"""Turns DOT text into a picture, with pygraphviz or else the system's Graphviz."""

import importlib.util
import os
import shutil
from pathlib import Path

from tapegraph.files import write_atomically

INSTALL = 'pip install "tapegraph[draw]"'
_TEXT_FORMATS = ("dot", "gv")
_FORMATS = ("svg", "png", "pdf", "jpg", "jpeg", "gif", "ps", "eps", "json")


def renderer() -> str | None:
    """What would draw a picture here, if anything."""
    if importlib.util.find_spec("pygraphviz"):
        return "pygraphviz"
    return "system Graphviz" if shutil.which("dot") else None


def draw(dot: str, path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in _TEXT_FORMATS + _FORMATS:
        known = ", ".join(f".{each}" for each in _FORMATS + _TEXT_FORMATS)
        raise ValueError(f"draw: expected a file name that ends in one of {known}, got {os.fspath(path)!r}")
    content = dot.encode() if suffix in _TEXT_FORMATS else _render(dot, suffix)
    write_atomically(path, lambda file: file.write_bytes(content))


def inline_svg(dot: str) -> str | None:
    return _render(dot, "svg").decode() if renderer() else None


def _render(dot: str, suffix: str) -> bytes:
    if renderer() is None:
        raise RuntimeError(f"draw: .{suffix} needs Graphviz: {INSTALL}. A .dot file needs nothing")
    if renderer() == "pygraphviz":
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=dot).draw(format=suffix, prog="dot"))
    import graphviz

    return bytes(graphviz.pipe("dot", suffix, dot.encode()))

"""Turns a tape into a file or a notebook's SVG, with pygraphviz or else the system's Graphviz."""

import os
import shutil
import warnings
from pathlib import Path

from tapegraph.engine.record import Record
from tapegraph.files import write_atomically
from tapegraph.viz import dot, plain_svg
from tapegraph.viz.picture import Picture

INSTALL = 'pip install "tapegraph[draw]"'
PYGRAPHVIZ, SYSTEM, PLAIN = "pygraphviz", "the system's Graphviz", "a plain layout, as SVG only"
_TEXT_FORMATS = ("dot", "gv")
_FORMATS = ("svg", "png", "pdf", "jpg", "jpeg", "gif", "ps", "eps")


def renderer() -> str | None:
    """What would draw a picture here, if anything."""
    error = _import_error()
    if error is None:
        return PYGRAPHVIZ
    if shutil.which("dot"):
        return SYSTEM
    # pygraphviz's wheel needs GLib and X11 libraries, which slim Linux images lack and pip cannot bring.
    return None if isinstance(error, ModuleNotFoundError) else PLAIN


def remedy() -> str:
    """How to get Graphviz, where there is none."""
    if renderer() == PLAIN:
        return f"pygraphviz cannot load ({_import_error()}); install that library, or the system's graphviz"
    return INSTALL


def draw(tape: list[Record], path: str | os.PathLike[str]) -> None:
    suffix = Path(path).suffix[1:].lower()
    if suffix not in _TEXT_FORMATS + _FORMATS:
        known = ", ".join(f".{each}" for each in _FORMATS + _TEXT_FORMATS)
        raise ValueError(f"draw: expected a file name that ends in one of {known}, got {os.fspath(path)!r}")
    content = dot.to_dot(tape).encode() if suffix in _TEXT_FORMATS else _render(tape, suffix)
    write_atomically(path, lambda file: file.write_bytes(content))


def inline_svg(tape: list[Record]) -> str | None:
    return _render(tape, "svg").decode() if renderer() else None


def _import_error() -> ImportError | None:
    try:
        import pygraphviz  # noqa: F401
    except ImportError as error:
        return error
    return None


def _render(tape: list[Record], suffix: str) -> bytes:
    chosen = renderer()
    if chosen == PYGRAPHVIZ:
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=dot.to_dot(tape)).draw(format=suffix, prog="dot"))
    if chosen == SYSTEM:
        import graphviz

        return bytes(graphviz.pipe("dot", suffix, dot.to_dot(tape).encode()))
    if chosen == PLAIN and suffix == "svg":
        warnings.warn(f"drawing with a plain layout, because {remedy()}", stacklevel=4)
        return plain_svg.to_svg(Picture(tape)).encode()
    raise RuntimeError(f"draw: .{suffix} needs Graphviz: {remedy()}. A .dot file needs nothing")

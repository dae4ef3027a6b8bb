"""Turns a picture into a file or a notebook's SVG, with pygraphviz or else the system's Graphviz."""

import base64
import os
import re
import shutil
from html import escape
from pathlib import Path

from tapegraph.engine.graph import Graph
from tapegraph.files import write_atomically
from tapegraph.utils.source import warn
from tapegraph.viz import dot, plain_svg, viewer
from tapegraph.viz.picture import Picture
from tapegraph.viz.text import count_of

INSTALL = 'pip install "tapegraph[draw]"'
PYGRAPHVIZ, SYSTEM, PLAIN = "pygraphviz", "the system's Graphviz", "a plain layout, as SVG only"
_FORMATS = ("svg", "png", "pdf", "html", "htm", "dot", "gv", "jpg", "jpeg", "gif", "ps", "eps")
_NARROW = 450  # points, which fit any notebook's cell


def renderer() -> str | None:
    """Return the name of the renderer that is available, or None."""
    error = _import_error()
    if error is None:
        return PYGRAPHVIZ
    if shutil.which("dot"):
        return SYSTEM
    # pygraphviz's wheel needs GLib and X11 libraries, which slim Linux images lack and pip cannot bring.
    return None if isinstance(error, ModuleNotFoundError) else PLAIN


def remedy() -> str:
    """Return advice on how to get Graphviz, where there is none."""
    if renderer() == PLAIN:
        return f"pygraphviz cannot load ({_import_error()}); install that library, or the system's graphviz"
    return INSTALL


class Drawing:
    """What a notebook shows of a graph: its picture or its page, or its table where nothing can draw."""

    def __init__(self, picture: Picture, is_interactive: bool = False) -> None:
        self._picture, self._is_interactive = picture, is_interactive

    def _repr_svg_(self) -> str | None:
        return _inline_svg(self._picture) if renderer() else None

    def _repr_html_(self) -> str | None:
        if self._is_interactive:
            return viewer.to_frame(self._picture)
        return instead_of_picture(self._picture.flow.graph)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Give a wide picture as HTML too, since JupyterLab cuts an SVG off at the cell's edge."""
        svg, html = self._repr_svg_(), self._repr_html_()
        if svg and not html and (width := re.search(r' width="(\d+)', svg)) and int(width[1]) > _NARROW:
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
            html = f'<img alt="The graph" style="max-width: 100%; height: auto" src="{source}">'
        return {kind: content for kind, content in (("image/svg+xml", svg), ("text/html", html)) if content}

    def __repr__(self) -> str:
        return f"<Picture of {count_of(len(self._picture.nodes), 'node')}; give draw a path to write a file>"


def instead_of_picture(graph: Graph) -> str | None:
    return None if renderer() else f"<pre>{escape(graph.summary())}\nFor a picture: {escape(remedy())}</pre>"


def draw(picture: Picture, path: str | os.PathLike[str] | None, is_interactive: bool) -> Drawing | None:
    """Write the picture to a file, or without a path return it for a notebook."""
    if path is None:
        return Drawing(picture, is_interactive)
    suffix = Path(path).suffix[1:].lower()
    if is_interactive and suffix not in ("html", "htm"):
        raise ValueError(f"interactive=True needs no path or an .html file, got {os.fspath(path)!r}")
    if suffix not in _FORMATS:
        known = ", ".join(f".{each}" for each in _FORMATS)
        raise ValueError(f"expected a file name that ends in one of {known}, got {os.fspath(path)!r}")
    if suffix in ("dot", "gv"):
        content = dot.to_dot(picture).encode()
    elif suffix in ("html", "htm"):
        content = viewer.to_html(picture, Path(path).stem).encode()
    else:
        content = _render(picture, suffix)
    write_atomically(path, lambda file: file.write_bytes(content))
    return None


def _inline_svg(picture: Picture) -> str:
    """Return the SVG without its prologue, and without titles, which would show internal names on hover."""
    svg = re.sub(
        r"<title>[^<]*</title>\n?|<!--.*?-->\n?", "", _render(picture, "svg").decode(), flags=re.DOTALL
    )
    return '<svg style="max-width: 100%; height: auto"' + svg.partition("<svg")[2]


def _import_error() -> ImportError | None:
    try:
        import pygraphviz  # noqa: F401
    except ImportError as error:
        return error
    return None


def _render(picture: Picture, suffix: str) -> bytes:
    chosen = renderer()
    if chosen == PYGRAPHVIZ:
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=dot.to_dot(picture)).draw(format=suffix, prog="dot"))
    if chosen == SYSTEM:
        import graphviz

        return bytes(graphviz.pipe("dot", suffix, dot.to_dot(picture).encode()))
    if chosen == PLAIN and suffix == "svg":
        warn(f"drawing with a plain layout, because {remedy()}")
        return plain_svg.to_svg(picture).encode()
    raise RuntimeError(f"this needs Graphviz: {remedy()}. An .html or .dot file and summary() need nothing")

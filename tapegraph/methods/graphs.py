"""A graph's pictures, tables and traces. Each method is a call into `viz`."""

# Only `Graph` inherits these methods, so they may take `self` to be one.
# mypy: disable-error-code="misc"

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import tapegraph as tg
from tapegraph.engine.state import local
from tapegraph.utils.errors import named

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph

Colouring: TypeAlias = Literal["time", "memory", "gradient"]


class GraphMethods:
    @named
    def draw(
        self: Graph,
        path: str | os.PathLike[str] | None = None,
        *,
        depth: int | None = None,
        collapse: str | Iterable[str] = (),
        fold: bool = True,
        backward: bool = False,
        color: Colouring | None = None,
        interactive: bool = False,
    ) -> object:
        """Write a picture as .svg, .png, .pdf, .html or .dot. Without a path, return it for a notebook.

        `depth` is how many levels of scopes stay open, and `collapse` names scopes to show as one node.
        Steps that repeat are drawn once, a layer or a call is one node, and scopes are collapsed until the
        picture fits about two screens, unless `fold` is False. `backward` adds that pass. `color` is "time",
        "memory" or "gradient". With `interactive`, a notebook shows the .html page, where scopes open.
        """
        picture = tg.viz.picture.compose(self, depth, collapse, fold, backward, color)
        return tg.viz.render.draw(picture, path, interactive)

    @named
    def to_dot(
        self: Graph,
        *,
        depth: int | None = None,
        collapse: str | Iterable[str] = (),
        fold: bool = True,
        backward: bool = False,
        color: Colouring | None = None,
    ) -> str:
        """The picture of `draw` as Graphviz DOT text."""
        return tg.viz.dot.to_dot(tg.viz.picture.compose(self, depth, collapse, fold, backward, color))

    @named
    def summary(
        self: Graph,
        by: Literal["scope", "op"] = "scope",
        *,
        depth: int | None = None,
        collapse: str | Iterable[str] = (),
        fold: bool = True,
    ) -> str:
        """A text table of shapes, parameters, bytes kept for backward and, with `profile`, times.

        By "scope" it follows the forward pass, with the options of `draw`. By "op" it totals each kind.
        """
        return tg.viz.table.summary(self, by, depth, collapse, fold)

    @named
    def export_trace(self: Graph, path: str | os.PathLike[str]) -> None:
        """Write the times that `profile` noted as JSON, which Perfetto opens."""
        tg.viz.trace.export(self, path)

    def _repr_svg_(self: Graph) -> str | None:
        return tg.viz.render.Drawing(tg.viz.picture.compose(self))._repr_svg_()

    def _repr_mimebundle_(self: Graph, **_: object) -> dict[str, str]:
        return tg.viz.render.Drawing(tg.viz.picture.compose(self))._repr_mimebundle_()

    def _repr_html_(self: Graph) -> str | None:
        return tg.viz.render.instead_of_picture(self)

    def __repr__(self: Graph) -> str:
        count, released = len(self.tape), sum(record.backward is None for record in self.tape)
        traits = ["1 op" if count == 1 else f"{count:,} ops"]
        if released:
            traits.append(f"{released:,} released")
        if self in local.state.graphs:
            traits.append("recording")
        traits += [name for name in ("check_nan", "profile") if getattr(self._watch, name, False)]
        if self._records_frozen:
            traits.append("record_frozen")
        return f"<Graph of {', '.join(traits)}>"

    @staticmethod
    def _make_watch(check_nan: bool, profile: bool) -> Any:
        return tg.viz.watch.Watch(bool(check_nan), bool(profile)) if check_nan or profile else None

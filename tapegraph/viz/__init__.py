"""Pictures, tables and profiles. They only read the tape, which `watch` adds measurements to.

`outline` and `folding` make a small tree of it. `table` prints that tree, and `picture` turns it into
nodes and edges, which `dot`, `render` and `viewer` write out.
"""

from tapegraph.viz import dot, fused, picture, render, table, trace, watch

__all__ = ["dot", "fused", "picture", "render", "table", "trace", "watch"]

"""Pictures, tables and profiles. They only read the tape.

`outline` and `folding` make a small tree of it. `table` prints that tree, and `picture` turns it into
nodes and edges, which `dot`, `render` and `viewer` write out.
"""

from tapegraph.viz import dot, picture, render, table, trace

__all__ = ["dot", "picture", "render", "table", "trace"]

"""Pictures and tables. They only read the tape."""

from tapegraph.viz import dot, render, table

__all__ = ["dot", "render", "table"]

"""The words that pictures and tables share."""

from tapegraph.kernels.devices import Shape
from tapegraph.kernels.dtypes import DType

_LONGEST = 200


def describe(shape: Shape, dtype: DType) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def printable(text: object) -> str:
    """A user's name on one line, with what cannot be shown written as in Python."""
    shown = "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text)[:_LONGEST]
    )
    return shown + "..." * (len(str(text)) > _LONGEST)

"""Class labels. After `check` they are int64, and -1 stands for an ignored one."""

from tapegraph.kernels import bounds
from tapegraph.kernels.devices import Array, xp_of


def check(labels: Array, classes: int, ignore_index: int) -> Array:
    """A checked copy. On a GPU, a label out of range is ignored until the host hears of it."""
    xp, labels = xp_of(labels), bounds.as_int64(labels)
    counted = labels != ignore_index
    bounds.check_range(xp.asarray(labels * counted), 0, classes, bounds.LABEL)
    return xp.where(counted & (labels >= 0) & (labels < classes), labels, -1)


def pick(x: Array, labels: Array, axis: int) -> Array:
    """Each label's element along `axis`; for an ignored label, the last."""
    xp = xp_of(x)
    return xp.take_along_axis(x, xp.expand_dims(labels, axis), axis).squeeze(axis)


def one_hot(labels: Array, classes: int, axis: int) -> Array:
    """A mask with a new `axis`, true at each label."""
    xp = xp_of(labels)
    return xp.expand_dims(labels, axis) == xp.arange(classes).reshape(-1, *[1] * (labels.ndim - axis))

"""What the ops should give, in NumPy, SciPy and plain loops. Other names are pooling's or NumPy's."""

import functools
import itertools

import numpy as np
from scipy import special

from tests import reference_pooling

erf, sigmoid, logsumexp = special.erf, special.expit, special.logsumexp


def __getattr__(name):
    if name[-2:] in ("1d", "2d", "3d"):
        return functools.partial(getattr(reference_pooling, name[:-2]), int(name[-2]))
    return getattr(reference_pooling if name.startswith(("segment_", "mask_split")) else np, name)


def _pair(value):
    return (value, value) if isinstance(value, int) else value


def relu(x):
    return np.maximum(x, 0)


def softmax(x, axis=-1):
    return special.softmax(x, axis)


def log_softmax(x, axis=-1):
    return special.log_softmax(x, axis)


def permute(x, *axes):
    return x.transpose(axes)


def view(x, *shape):
    return x.reshape(shape)


def flatten(x, start_axis, end_axis):
    return x.reshape(*x.shape[:start_axis], -1, *x.shape[end_axis + 1 :])


def as_contiguous(x):
    return x


def transpose_batch(x, batch_size):
    return np.stack([x[row] for b in range(batch_size) for row in range(b, len(x), batch_size)])


def at_set(x, index, values):
    y = x.copy()
    places = np.arange(x.size).reshape(x.shape)[index]
    for place, value in zip(np.ravel(places), np.broadcast_to(values, np.shape(places)).ravel(), strict=True):
        y.flat[place] = value
    return y


def at_add(x, index, values):
    y = x.copy()
    places = np.arange(x.size).reshape(x.shape)[index]
    for place, value in zip(np.ravel(places), np.broadcast_to(values, np.shape(places)).ravel(), strict=True):
        y.flat[place] += value
    return y


def linear(x, weight, bias=0):
    return np.einsum("...i,oi->...o", x, weight) + bias


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if x.ndim == 3:
        return conv2d(x[None], weight, bias, stride, padding, dilation, groups)[0]
    (sy, sx), (dy, dx) = _pair(stride), _pair(dilation)
    outputs, channels, height, width = weight.shape
    spans = dy * (height - 1), dx * (width - 1)
    sides = [(n // 2, n - n // 2) for n in spans] if padding == "same" else [(n, n) for n in _pair(padding)]
    x = np.pad(x, [(0, 0), (0, 0), *sides])
    rows, columns = range(0, x.shape[2] - spans[0], sy), range(0, x.shape[3] - spans[1], sx)
    y = np.zeros((len(x), outputs, len(rows), len(columns)))
    for o, (i, top), (j, left) in itertools.product(range(outputs), enumerate(rows), enumerate(columns)):
        first = o // (outputs // groups) * channels
        patch = x[:, first : first + channels, top : top + spans[0] + 1 : dy, left : left + spans[1] + 1 : dx]
        y[:, o, i, j] = (patch * weight[o]).sum(axis=(1, 2, 3)) + (0 if bias is None else bias[o])
    return y


def mse_loss(x, target, reduction="mean"):
    return {"mean": np.mean, "sum": np.sum, "none": np.asarray}[reduction]((x - target) ** 2)


def cross_entropy(logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    axis = int(logits.ndim > 1)
    log_p, target = np.moveaxis(special.log_softmax(logits, axis), axis, -1), np.asarray(target)
    classes = log_p.shape[-1]
    weight = np.ones(classes) if weight is None else np.asarray(weight)
    losses, count = np.zeros(log_p.shape[:-1]), 0
    for place in np.ndindex(losses.shape):
        if target.dtype.kind == "f":
            shares, count = np.moveaxis(target, axis, -1)[place], count + 1
        elif target[place] == ignore_index:
            continue
        else:
            shares, count = np.eye(classes)[target[place]], count + weight[target[place]]
        losses[place] = -np.sum(
            weight * (shares * (1 - label_smoothing) + label_smoothing / classes) * log_p[place]
        )
    return {"mean": losses.sum() / count, "sum": losses.sum(), "none": losses}[reduction]

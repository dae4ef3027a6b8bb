"""Seeded random array programs, with views, writes, broadcasts, reductions and mixed dtypes.

A program draws its choices from its seed and from the shapes that it meets, so every run of it does the same.
"""

import numpy as np

import tapegraph as tg

_LENGTHS = [1, 1, 2, 3, 3, 4, 5, 7, 8, 12, 17, 20, 33, 64]
_LONG = [300, 1030, 4096, 9001]
_MAX_SIZE = 40_000
_UNARY = [
    *(tg.tanh, tg.sin, tg.negative, tg.sigmoid, tg.softplus, tg.gelu, tg.copy),
    lambda x: tg.sqrt(x * x + 1),
    lambda x: (x * x + 1) ** -1.5,
    lambda x: tg.exp(-x * x),
    lambda x: 0.5 * x + 0.25,
    lambda x: abs(tg.exp(1j * x) + 2),
    lambda x: (tg.exp(1j * x) * x).imag,
]
_BINARY = [tg.add, tg.subtract, tg.logaddexp, lambda a, b: tg.tanh(a * b), lambda a, b: a / (b * b + 1)]


class Program:
    """`program(*program.inputs(device))` gives a list of tensors. `dtypes` are those that it may mix."""

    def __init__(self, seed, dtypes=("float64",), steps=14):
        self.seed, self.dtypes, self.steps = seed, dtypes, steps

    def inputs(self, device):
        rng = np.random.default_rng(self.seed)
        shape = [int(n) for n in rng.choice(_LENGTHS, rng.integers(1, 4))]
        while np.prod(shape) > _MAX_SIZE // 8:
            shape.pop()
        axis, kind = rng.integers(len(shape)), rng.random()
        if kind < 0.25:
            shape[axis] = 1
            shape[axis] = min(int(rng.choice(_LONG)), _MAX_SIZE // int(np.prod(shape)))
        elif kind < 0.3:
            shape[axis] = 0
        shapes = [shape, shape, [n if rng.random() < 0.5 else 1 for n in shape][rng.integers(2) :]]
        return [tg.tensor(rng.standard_normal(each), rng.choice(self.dtypes), device) for each in shapes]

    def __call__(self, *inputs):
        self._rng, self._pool = np.random.default_rng([self.seed, 1]), [x * 1.5 for x in inputs]
        moves = [self._unary, *[self._binary] * 3, self._view, self._view, self._write, self._write]
        moves += [
            self._reduce,
            self._reduce,
            self._centre,
            self._join,
            self._shift,
            self._outer,
            self._opaque,
        ]
        for _ in range(self.steps):
            y = self._choose(moves)(self._recent())
            if y.size <= _MAX_SIZE:
                self._pool.append(y)
        return [*self._pool[-3:], self._choose(self._pool)]

    def energy(self, *inputs):
        return sum(tg.sin(y.astype("float64") + n).sum() for n, y in enumerate(self(*inputs)))

    def _choose(self, options):
        return options[self._rng.integers(len(options))]

    def _recent(self):
        return self._choose(self._pool[-3:] if self._rng.random() < 0.6 else self._pool)

    def _axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self._rng.random() < 0.5)

    def _beside(self, shape):
        """Return a tensor that broadcasts to that shape."""

        def fits(x):
            return x.ndim <= len(shape) and all(
                n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
            )

        found = list(filter(fits, self._pool))
        return self._choose(found) if found else tg.sin(self._recent().sum() / 50)

    def _index(self, x):
        def item(n):
            start, stop = sorted(self._rng.integers(0, n + 1, 2).tolist())
            options = [slice(None), slice(None), slice(1, None), slice(-1), slice(1, -1), slice(start, stop)]
            options += [
                slice(None, None, -1),
                slice(start, None, 2),
                slice(stop, None, -3),
                *[start % (n or 1)] * bool(n),
            ]
            return self._choose(options)

        return *map(item, x.shape), ...

    def _unary(self, x):
        return x.astype(self._choose(self.dtypes)) if self._rng.random() < 0.2 else self._choose(_UNARY)(x)

    def _binary(self, x):
        a, b = (x, self._beside(x.shape))[:: self._choose([1, -1])]
        if self._rng.random() < 0.2:
            return tg.where(tg.tensor(self._rng.random(x.shape[-1:]) < 0.5, device=x.device), a, b)
        return self._choose(_BINARY)(a, b)

    def _view(self, x):
        if (kind := self._rng.integers(5)) == 0:
            return x.permute(tuple(self._rng.permutation(x.ndim).tolist()))
        if kind == 1:  # of a copy, since whether a reshape is a view depends on the layout
            factor = self._choose([n for n in (1, 2, 3, 4, 5) if x.size % n == 0])
            return x.copy().reshape(
                self._choose([(x.size,), (factor, x.size // factor), (x.size // factor, factor)])
            )
        if kind == 2 and x.ndim < 4:
            return tg.expand_dims(x, int(self._rng.integers(x.ndim + 1)))
        return x[self._index(x)]

    def _write(self, x):
        index = self._index(x)
        shape = x[index].shape
        values = self._choose([0.5, self._beside(shape), tg.flip(x[index]), tg.cos(x[index])])
        if self._rng.random() < 0.5:
            x[index] = values
        else:
            x[index] += values * 0.5
        return x

    def _reduce(self, x):
        axes, keeps = self._axes(x), self._choose([True, False])
        count = np.prod([x.shape[axis] for axis in axes])
        if not count:
            return x.sum(axes, keepdims=keeps)
        return self._choose([tg.mean, tg.mean, tg.var, tg.logsumexp, self._scaled_sum])(
            x, axes, keepdims=keeps
        )

    @staticmethod
    def _scaled_sum(x, axes, keepdims):
        return tg.sum(x * 0.125, axes, keepdims=keepdims) * (8 / max(x.size, 1) ** 0.5)

    def _centre(self, x):
        if not x.size:
            return x
        axes = self._axes(x)
        powers = tg.exp(x - x.max(axes, keepdims=True).detach())
        return (
            powers / powers.mean(axes, keepdims=True)
            if self._rng.random() < 0.5
            else x - x.mean(axes, keepdims=True)
        )

    def _join(self, x):
        other = tg.broadcast_to(self._beside(x.shape), x.shape)
        if x.ndim in (1, 2, 3) and self._rng.random() < 0.6:
            return tg.concatenate([x, other, x][: self._rng.integers(2, 4)], int(self._rng.integers(x.ndim)))
        return tg.stack([other, x], int(self._rng.integers(x.ndim + 1))) if x.ndim < 4 else x

    def _shift(self, x):
        if not (x.ndim and x.size):
            return x
        axis = int(self._rng.integers(x.ndim))
        if self._rng.random() < 0.5:
            return x + tg.roll(x, int(self._rng.integers(-3, 4)), self._choose([axis, axis, None]))
        mode = self._choose(["constant", "constant", "wrap", "edge", "reflect"])
        return tg.pad(x, self._rng.integers(0, 3, (x.ndim, 2)).tolist(), mode)

    def _outer(self, x):
        if not (x.ndim in (1, 2) and 0 < x.size * len(x) <= _MAX_SIZE):
            return x
        return tg.tanh(x[:, None] - x[None]).mean(int(self._rng.integers(2)))

    def _opaque(self, x):
        if not (x.ndim and x.size):
            return x
        if (kind := self._rng.integers(5)) > 1:
            axes = [self._rng.integers(-n, n, self._choose([3, (2, 1), (2, 3)])) for n in x.shape[:2]]
            return x[self._choose([axes[0], tuple(axes), (*[slice(None)] * (len(axes) - 1), axes[-1])])]
        return tg.softmax(x) if kind == 1 else tg.cumsum(x, 0) / len(x)

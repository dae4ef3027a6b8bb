"""NumPy's random draws, as tensors. Those of a distribution that is shifted and scaled have gradients."""

import functools
import sys
from typing import Any

import numpy as np

from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Function, Lacking, answering, as_array, as_arrays, device_for


def _drawn(draw: Function, size: Any, *parameters: Any) -> list[Tensor]:
    """Return a standard distribution's numbers, and then the parameters."""
    tensors = as_arrays(*parameters)
    shape = np.broadcast_shapes(*[x.shape for x in tensors]) if size is None else size
    return [as_array(draw(shape), tensors[0].device), *tensors]


def normal(source: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    z, loc, scale = _drawn(source.standard_normal, size, loc, scale)
    return loc + scale * z


def lognormal(source: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return np.exp(normal(source, mean, sigma, size))


def uniform(source: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    share, low, high = _drawn(source.random, size, low, high)
    return low + (high - low) * share


def exponential(source: Any, scale: Any = 1.0, size: Any = None) -> Any:
    z, scale = _drawn(source.standard_exponential, size, scale)
    return scale * z


def permutation(source: Any, x: Any, axis: int = 0) -> Any:
    if not (x := as_array(x, device_for(x))).ndim:
        raise Lacking("a count")
    return x.take(source.permutation(x.shape[axis]), axis)


def shuffle(source: Any, x: Any, axis: int = 0) -> None:
    if isinstance(x, Tensor):
        x[...] = permutation(source, x, axis)
    else:  # a list of tensors
        x[:] = [x[i] for i in source.permutation(len(x))]


_OURS: dict[str, Function] = {
    each.__name__: each for each in (exponential, lognormal, normal, permutation, shuffle, uniform)
}


def drawing(source: Any, real: Function, name: str) -> Function:
    """Return our function for one of `source`, which is a generator or `np.random` itself."""
    ours = _OURS.get(name.rpartition(".")[2])
    return answering(real, name, ours and functools.partial(ours, source))


def _method(kind: type, name: str) -> Function:
    real = getattr(kind, name)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        rebinding, bound = local.state.rebinding, functools.partial(real, self)
        if rebinding is None or not rebinding.is_called_by_user(sys._getframe(1)):
            return bound(*args, **kwargs)
        return drawing(self, bound, f"{kind.__name__}.{name}")(*args, **kwargs)

    return call


def _giving_tensors(kind: type) -> Any:
    """Return a subclass of a generator, whose draws are tensors for a user's code under `differentiable`."""
    names = [name for name, value in vars(kind).items() if callable(value) and not name.startswith("_")]
    return type(kind.__name__, (kind,), {name: _method(kind, name) for name in names})


Generator, _RandomState = _giving_tensors(np.random.Generator), _giving_tensors(np.random.RandomState)


def default_rng(seed: Any = None) -> Any:
    made = np.random.default_rng(seed)
    return made if made is seed else Generator(made.bit_generator)


class _MakesRandomStates:
    def __call__(self, seed: Any = None) -> Any:
        return _RandomState(seed)

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, np.random.RandomState)


RandomState = _MakesRandomStates()

"""Programs that were written without a thought for us, against plain NumPy and finite differences."""

import functools
import importlib

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import devices
from tests.support.helpers import assert_close, host

FIXED = ["seismic", "optics", "molecule", "registration", "mixture", "spectrum"]  # nothing read on the host
FOR_NUMPY = [*FIXED, "gaussian_process", "kalman", "predator_prey", "topology"]
STEERED_BY_THE_HOST = ["predator_prey", "topology"]
FOR_CUPY = ["ptychography", "lattice_boltzmann"]


def program(name):
    return importlib.import_module(f"tests.rebinding.programs.{name}")


@functools.cache
def reference(name):
    """The plain program's value, a direction, and its slope in that direction."""
    loss, x = program(name).loss, program(name).START
    direction, step = np.random.default_rng(0).normal(size=x.shape), 1e-5
    up, down = (float(loss(x + side * step * direction)) for side in (1, -1))
    return float(loss(x)), direction, (up - down) / (2 * step)


def check(name, transformed, device):
    x = devices.to_device(program(name).START, device)
    value, direction, slope = reference(name)
    got, gradient = transformed(x)
    assert type(gradient) is type(x) and gradient.dtype == np.float64
    assert_close(got, value, 1e-9)
    assert_close(np.sum(host(gradient) * direction), slope, 2e-6)


def transforms(name):
    f = tg.differentiable(program(name).loss)
    return {
        "plain": tg.value_and_grad(f),
        "checkpoint": tg.value_and_grad(lambda x: tg.checkpoint(f, x)),
        "compile": tg.compile(tg.value_and_grad(f)),
    }


@pytest.mark.parametrize("how", ["plain", "checkpoint"])
@pytest.mark.parametrize("name", FOR_NUMPY)
def test_a_numpy_program(name, how, backend):
    check(name, transforms(name)[how], backend)


@pytest.mark.parametrize("name", FOR_NUMPY)
def test_the_tangent_of_a_numpy_program(name):
    value, direction, slope = reference(name)
    got, tangent = tg.jvp(tg.differentiable(program(name).loss), (program(name).START,), (direction,))
    assert_close(got, value, 1e-9)
    assert_close(tangent, slope, 2e-6)


@pytest.mark.parametrize("name", STEERED_BY_THE_HOST)
def test_a_batch_of_adaptive_or_sparse_solves_is_refused(name):
    with pytest.raises(RuntimeError, match="vmap: this needs the values"):
        tg.vmap(transforms(name)["plain"])(program(name).START[None])


@pytest.mark.parametrize("name", [name for name in FOR_NUMPY if name not in STEERED_BY_THE_HOST])
def test_a_batch_of_a_numpy_program(name):
    f, x = transforms(name)["plain"], program(name).START
    for got, *expected in zip(tg.vmap(f)(np.stack([x, 0.99 * x])), f(x), f(0.99 * x), strict=True):
        assert_close(got, np.stack(expected), 1e-8)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("name", FIXED)
def test_a_compiled_numpy_program(name, backend):
    compiled = transforms(name)["compile"]
    for _ in range(3):  # it is warmed up, recorded and replayed
        check(name, compiled, backend)


@pytest.mark.parametrize("name", ["gaussian_process", "kalman", "topology"])
def test_a_program_with_solvers_compiles_on_a_cpu(name):
    check(name, transforms(name)["compile"], "cpu")


@pytest.mark.parametrize("how", ["plain", "checkpoint", pytest.param("compile", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FOR_CUPY)
def test_a_cupy_program(name, how, gpu):
    transformed = transforms(name)[how]
    for _ in range(3 if how == "compile" else 1):
        check(name, transformed, gpu)


@pytest.mark.parametrize("name", FOR_CUPY)
def test_a_cupy_program_that_is_given_a_host_array(name, gpu):
    check(name, transforms(name)["plain"], "cpu")


@pytest.mark.parametrize("name", FOR_NUMPY)
def test_without_a_gradient_it_gives_the_value_where_the_argument_is(name, backend):
    value = tg.differentiable(program(name).loss)(devices.to_device(program(name).START, backend))
    assert type(value) is (np.float64 if backend == "cpu" else devices.gpu_array)
    assert_close(value, reference(name)[0], 1e-9)


@pytest.mark.parametrize("name", FIXED)
def test_with_a_gpu_argument_no_array_comes_back_to_the_host(name, gpu, monkeypatch):
    x, copied, to_host = devices.to_device(program(name).START, gpu), [], devices.to_host
    monkeypatch.setattr(devices, "to_host", lambda array: copied.append(array) or to_host(array))
    assert devices.is_gpu_array(transforms(name)["plain"](x)[1])
    assert not any(map(devices.is_gpu_array, copied))


@pytest.mark.parametrize("name", ["optics", "molecule", "mixture"])
def test_second_derivatives(name):
    f, x, direction = tg.differentiable(program(name).loss), program(name).START, reference(name)[1]
    up, down = (tg.grad(f)(x + side * 1e-6 * direction) for side in (1, -1))
    assert_close(tg.hessian(f)(x) @ direction, (up - down) / 2e-6, 1e-6)

"""Sizes past the limits of a GPU's grid and of 32-bit indices."""

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.backend import devices
from tests.support.helpers import assert_close, value_and_gradients

SIDE = 64
LABELS = np.arange(SIDE * SIDE).reshape(1, SIDE, SIDE) // 100

FUNCTIONS = {
    "max_pool": lambda x: tg.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: tg.avg_pool2d(x, 2),
    "adaptive": lambda x: tg.adaptive_avg_pool2d(x, 3),
    "fractional": lambda x: tg.fractional_max_pool2d(x, alpha=1.5, u=np.full((*x.shape[:2], 2), 0.3)),
    "unpool": lambda x: tg.max_unpool2d(*tg.max_pool2d(x, 2, return_indices=True), 2),
    "segment_mean": lambda x: tg.segment_pool(x, LABELS[:, : x.shape[2], : x.shape[3]]),
    "segment_max": lambda x: tg.segment_pool(x, labels_for(x), "max"),
    "segment_variance": lambda x: tg.segment_moments(x, labels_for(x))[2],
    "permute": lambda x: x.permute(0, 3, 1, 2).as_contiguous(),
    "flip": lambda x: tg.flip(x, 2).as_contiguous(),
    "sum": lambda x: x.sum(2),
}


def labels_for(x):
    return tg.broadcast_to(
        tg.tensor(LABELS[:, : x.shape[2], : x.shape[3]], "int8", x.device), (len(x), *x.shape[2:])
    )


def check_repeats_of_a_few_images(function, few, repeats, device):
    """The images repeat with a period that no power of two is a multiple of, so a wrapped index shows."""
    expected = value_and_gradients(function, few)
    many = tg.broadcast_to(few.to(device), (repeats, *few.shape)).reshape(-1, *few.shape[1:])
    many.requires_grad = True
    for got, each in zip(value_and_gradients(function, many), expected, strict=True):
        got = got.reshape(repeats, *each.shape)
        assert_close(got[-1], each, 2e-3)
        assert (got == got[-1]).all()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_70000_images(name, device):
    check_repeats_of_a_few_images(FUNCTIONS[name], tg.randn(7, 2, 4, 6, device="cpu"), 10000, device)


def test_more_than_2_to_the_31_elements(real_gpu):
    """One test for all, so that parallel workers do not fill the card together."""
    cupy = devices.xp_on(real_gpu)
    if cupy.cuda.Device().mem_info[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")
    for function, channels in [*((each, 1) for each in FUNCTIONS.values()), (FUNCTIONS["segment_max"], 16)]:
        few = tg.randn(3, channels, SIDE, SIDE, dtype="float16", device="cpu")
        check_repeats_of_a_few_images(function, few, 2**31 // few.size + 50, real_gpu)
        cupy.get_default_memory_pool().free_all_blocks()

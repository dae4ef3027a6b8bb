import itertools

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.scipy import fft
from tests.scipy.against_scipy import check, check_names, check_transforms, check_values, normal

NORMS = None, "ortho", "forward"


def test_names():
    check_names(fft)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_fourier_transforms(name, device):
    def case(m, x):
        one, two, many = (getattr(m, name + suffix) for suffix in ("", "2", "n"))
        sized = [(one(x, 5, 0, norm, workers=2), many(x, (3, 5), (2, 0), norm)) for norm in NORMS]
        return one(x=x), two(x), many(x), many(x, 3), many(x, axes=1), two(x, (-1, 3)), sized

    x = normal(2, 3, 4, dtype="float64" if name in ("rfft", "ihfft") else "complex128")
    check_values(fft, case, x)
    check_values(fft, case, x.real.astype("float32"), tolerance=1e-5)
    check(fft, lambda m, x: getattr(m, name + "n")(x, (3, 5), (2, 0)), x)


def test_shifts(device):
    check(fft, lambda m, x: (m.fftshift(x), m.ifftshift(x, 1)), normal(3, 5))


@pytest.mark.parametrize("type", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
def test_cosine_and_sine_transforms(name, type, device):
    def case(m, x):
        one, many = getattr(m, name), getattr(m, name + "n")
        options = itertools.product(NORMS, (None, False, True))
        scaled = [one(x, type, norm=norm, orthogonalize=choice) for norm, choice in options]
        return scaled, one(x, type, 2), one(x, type, 6, 0, "ortho"), many(x, type), many(x, type, s=[3])

    check_values(fft, case, normal(2, 5))
    check(fft, lambda m, x: getattr(m, name + "n")(x, type, (3, -1), (1, 0), "ortho"), normal(3, 4))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int64"])
def test_dtypes_are_scipys(dtype, device):
    x = np.array([1, 4, 2]) * (1 + 2j if dtype == "complex64" else 1)
    check_values(
        fft, lambda m, x: (m.fft(x), m.dct(x), m.idst(x, 4), m.dct(x[:1])), x.astype(dtype), tolerance=1e-5
    )


@pytest.mark.parametrize("options", [{"type": 5}, {"norm": "none"}, {"n": 0}, {"type": 1, "n": 1}])
def test_bad_options_raise(options):
    with pytest.raises(ValueError, match="dct: expected"):
        fft.dct(tg.ones(4), **options)


def test_transforms(device):
    check_transforms(fft, lambda m, x: (m.idctn(m.dstn(x) ** 2), m.fftshift(m.rfft2(x))), normal(3, 4))

"""What msd.py does without folders: it denoises scikit-image's pictures, beside two classic filters."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar
from skimage import color, data, filters, metrics, restoration, util

from msd_images import Slice
from msd_model import Model
from msd_samples import Pairs

NOISE = 0.1  # the standard deviation, where white is 1
TRAINING = "astronaut", "coffee", "rocket", "brick", "gravel", "text", "page", "immunohistochemistry"
UNSEEN = "camera", "coins", "chelsea"
_FILTERS = {
    "Gaussian filter": (filters.gaussian, (0.3, 3.0)),
    "total variation": (restoration.denoise_tv_chambolle, (0.02, 0.3)),
}


def _picture(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Noisy and clean, in grey."""
    pixels = getattr(data, name)()
    clean = util.img_as_float32(color.rgb2gray(pixels) if pixels.ndim == 3 else pixels)
    return clean + NOISE * np.random.default_rng(list(name.encode())).standard_normal(
        clean.shape, np.float32
    ), clean


def training_pairs() -> Pairs:
    noisy, clean = zip(
        *([Slice(Path(name), None, each[None]) for each in _picture(name)] for name in TRAINING), strict=True
    )
    return list(noisy), dict(enumerate(clean))


def _psnr(clean: np.ndarray, result: np.ndarray) -> float:
    return metrics.peak_signal_noise_ratio(clean, result, data_range=1)


def _at_its_best(name: str, noisy: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """A filter whose strength is tuned on this very picture, with the clean one at hand."""
    function, bounds = _FILTERS[name]
    best = minimize_scalar(
        lambda strength: -_psnr(clean, function(noisy, strength)), bounds=bounds, options={"xatol": 1e-3}
    )
    return function(noisy, best.x)


def compare(model: Model, path: Path) -> None:
    """Print the PSNR of each method on pictures that the model has not seen, and draw their middles."""
    figure, scores = Figure(figsize=(15, 9.6), layout="constrained"), {}
    for name, row in zip(UNSEEN, figure.subplots(len(UNSEEN), 5), strict=True):
        noisy, clean = _picture(name)
        results = {"noisy": noisy, **{method: _at_its_best(method, noisy, clean) for method in _FILTERS}}
        results["network"] = model.apply(noisy[None])[0]
        for method, result in results.items():
            scores.setdefault(method, []).append(_psnr(clean, result))
        panels = {f"{method}: {scores[method][-1]:.2f} dB": result for method, result in results.items()}
        middle = tuple(slice(n // 2 - 128, n // 2 + 128) for n in clean.shape)
        for axes, (title, result) in zip(row, (panels | {name: clean}).items(), strict=True):
            axes.imshow(result[middle], cmap="gray", vmin=0, vmax=1)
            axes.set(title=title, xticks=[], yticks=[])
    print(f"{'PSNR in dB':<16}" + "".join(f"{name:>9}" for name in (*UNSEEN, "mean")))
    for method, values in scores.items():
        print(f"{method:<16}" + "".join(f"{value:>9.2f}" for value in (*values, np.mean(values))))
    figure.savefig(path)
    print(f"wrote {path}")

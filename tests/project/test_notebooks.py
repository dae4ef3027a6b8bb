"""Each notebook runs top to bottom, and is committed with its outputs."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import tapegraph as tg
from tapegraph.testing import check_adjoint, check_kernel
from tapegraph.viz import render

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def figures(pattern, text):
    return [float(each) for each in re.findall(pattern, text)]


def tour(text):
    losses = figures(r"loss ([\d.]+)", text)
    assert losses[-1] < losses[0] / 20 and "repeated 20 times" in text


def pooling(text):
    assert "12 KiB" in text and text.count("<Figure") == 4  # a byte for each of 3 * 64 * 64 results


def denoising(text):
    _, gaussian, network = figures(r": ([\d.]+) dB", text)
    assert network > gaussian + 1


def debugging(text):
    assert re.search(r"backward of sqrt, recorded in scope .*UnitLength\), at Cell In\[1\], line 7", text)
    before, after = figures(r"halve .* (\d+)%", text)
    assert before > after


def phase_retrieval(text):
    before, after = figures(r"phase error \w+: ([\d.]+) rad", text)
    assert after < before / 10 and re.search(r"fft +complex128", text)


def writing_a_kernel(text):
    filtered, fitted = figures(r": ([\d.]+)% error", text)
    assert fitted < 15 and fitted < filtered / 2
    assert "check_adjoint passed" in text and re.search("check_kernel (passed|is skipped)", text)
    assert re.search(r"radon .*\d+%", text) and re.search(r"length .*\d+%", text)


def compiling(text):
    before, after = figures(r"speed error \w+: ([\d.]+)", text)
    (difference,) = figures(r"largest difference: (\S+)", text)
    assert after < before / 10 and difference < 1e-12
    assert max(figures(r"kernel \d+ +(\d+) ", text)) > 70  # the steps share their kernels


def fitting(text):
    rates = re.findall(r"([\d.]+) ± ([\d.]+), truly ([\d.]+)", text)
    values, errors, truth = np.array(rates, float).T
    assert len(rates) == 4 and all(abs(values - truth) < 3 * errors) and all(errors < truth / 10)
    assert figures(r"scatters by ([\d.]+)", text) == pytest.approx([1] * 4, abs=0.3)


@pytest.mark.skipif(render.renderer() is None, reason=f"needs Graphviz: {render.INSTALL}")
@pytest.mark.parametrize(
    ("path", "check"),
    list(
        zip(
            NOTEBOOKS,
            [tour, pooling, denoising, debugging, phase_retrieval, writing_a_kernel, compiling, fitting],
            strict=True,
        )
    ),
    ids=[p.stem for p in NOTEBOOKS],
)
@pytest.mark.slow
def test_it_runs(path, check, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(Path(tg.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=tmp_path, timeout=600)
    shown = [
        text for each in outputs(notebook) for text in (each.get("text", ""), *each.get("data", {}).values())
    ]
    check("\n".join(shown))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_saved_small_and_with_clean_outputs(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1)) and path.stat().st_size < 300_000
    assert any(kind.startswith("image/") for output in outputs(notebook) for kind in output.get("data", {}))
    assert not any(
        each["output_type"] == "error" or each.get("name") == "stderr" for each in outputs(notebook)
    )


@pytest.mark.parametrize("n", [7, 12])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_the_kernel_notebooks_cuda_agrees_with_its_twins(gpu, dtype, tolerance, n):
    (path,) = (each for each in NOTEBOOKS if each.stem.endswith("writing-a-kernel"))
    names = {"np": np, "tg": tg}
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        if "kernels" in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    angles = tg.tensor(np.radians([0, 20, 45, 70, 90, 110, 135, 160, 180, 250, -30]), dtype).data
    image, sinogram = tg.randn((n, n), dtype=dtype), tg.randn((len(angles), n), dtype=dtype)
    check_kernel(names["length"], image, image.T, tolerance=tolerance)
    check_kernel(names["project"], image, angles, shape=sinogram.shape, tolerance=tolerance)
    check_kernel(names["backproject"], sinogram, angles, shape=image.shape, tolerance=tolerance)
    radon = names["scanner"](n, angles)
    check_adjoint(radon, radon.adjoint, image, tolerance)

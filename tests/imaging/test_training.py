"""`python -m tapegraph msd train`, run as a user runs it, on files as people save them."""

import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tracemalloc
from argparse import Namespace
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

import tapegraph as tg
from tapegraph.files import holding
from tapegraph.imaging import names, volumes
from tapegraph.imaging.formats.detection import Choice
from tapegraph.imaging.training import losses, samples
from tapegraph.imaging.training.patches import Patches, Sampler
from tests.imaging.support import RNG, SMALL, inputs_of, noise, save, save_all, save_indexed
from tests.support.helpers import assert_close

ROOT = Path(__file__).parents[2]
GREY = noise(5, 6)
BLACK, RED, GREEN = [0, 0, 0], [255, 0, 0], [0, 255, 0]


def pairs(inputs="in", targets="out"):
    return samples.open_pairs(Path(inputs), Path(targets), (Choice(), Choice()), False)


def labelled(unlabelled=None):
    return samples.survey([pairs()], True, unlabelled)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--steps 2500", "--self-supervised --steps 1200"])
def test_without_files_it_beats_the_classic_filters(options, run, device):
    pytest.importorskip("skimage")
    output = run(f"train {options}")
    mean = {name: float(value) for name, value in re.findall(r"^([a-zA-Z ]+?)  .* (\d+\.\d+)$", output, re.M)}
    assert mean["network"] > mean["total variation"] > mean["Gaussian filter"] > mean["noisy"] + 7
    assert np.asarray(Image.open("msd-output/denoised.png")).std() > 20


def test_regression_takes_the_next_slice_from_its_neighbours(run, device):
    volume = 100 * noise(12, 20, 24, dtype="uint16")
    following = np.concatenate([volume[1:], volume[-1:]]) / np.float32(1e8)
    holed = np.where(RNG(1).random(volume.shape) < 0.3, np.float32("nan"), following)
    save_all("in/scan2_{}.TIF", volume)
    save_all("out/truth-{:04}.tiff", holed)
    for stray in "notes.txt", "._scan2_3.TIF", "Thumbs.db", "photo.jpg":
        Path("in", stray).write_text("not an image")
    Path("in/old.tif").mkdir()
    run(f"train in out --slices 3 --steps 500 {SMALL}")
    assert "warning" not in run("predict msd-output/model.safetensors in")
    results = np.stack([tifffile.imread(f"msd-results/scan2_{i}.TIF") for i in range(12)])
    assert_close(results, following, 0.02)

    save("stack.tif", volume)
    run("predict msd-output stack.tif --out whole")
    assert_close(tifffile.imread("whole/stack.tif"), results)
    save("shallow.tif", (volume // 256).astype("uint8"))
    assert "same bit depth" in run("predict msd-output shallow.tif")


@pytest.mark.parametrize("unlabelled", ["7", "#070707"])
def test_segmentation_learns_from_a_few_pixels_and_writes_the_same_values(unlabelled, run, device):
    grey = 80 * (noise(3, 24, 24) // 84)
    palette = np.array([255, 0, 40] if unlabelled == "7" else [[255, 0, 0], [0, 0, 0], [9, 200, 30]], "uint8")
    truth = palette[grey // 80]
    labels = truth.copy()
    labels[RNG(1).random(grey.shape) < 0.8] = 7
    save_all("in/{}.png", grey)
    save_all("labels/{}_mask.PNG", labels[:2])
    run(f"train in labels --segment --sparse --unlabelled {unlabelled} --steps 200 {SMALL}")
    run("predict msd-output in")
    result = np.asarray(Image.open("msd-results/2.png"))
    assert result.dtype == "uint8" and (result == truth[2]).mean() > 0.99


def test_an_interrupted_run_resumes_to_the_same_model(run, device, monkeypatch):
    save("a.tif", noise(2, 20, 20))
    save("b.tif", noise(2, 20, 20)[:, ::-1] // 2)
    command = f"train a.tif b.tif --steps 50 {SMALL}"
    run(f"{command} --out whole")
    step, calls = tg.optim.Adam.step, iter(range(100))

    def interrupted_step(self):
        if next(calls) == 26:
            os.kill(os.getpid(), signal.SIGINT)
        step(self)

    monkeypatch.setattr(tg.optim.Adam, "step", interrupted_step)
    with pytest.raises(SystemExit, match="stopped at step 27"):
        run(command)
    assert "resuming from step 27" in run(command)
    for name in "model", "checkpoint":
        assert (
            Path(f"whole/{name}.safetensors").read_bytes()
            == Path(f"msd-output/{name}.safetensors").read_bytes()
        )
    with pytest.raises(SystemExit, match="differs in depth and data"):
        run(f"train b.tif a.tif {SMALL} --depth 5")
    assert "resuming" not in run(f"train b.tif a.tif {SMALL} --steps 1 --restart")


def test_a_restart_does_not_delete_a_write_protected_model(run):
    save("x.tif", noise(2, 20, 24))
    Path("out").mkdir()
    (model := Path("out/model.safetensors")).write_text("old")
    model.chmod(0o444)
    with pytest.raises(SystemExit, match="write-protected"):
        run(f"train x.tif x.tif --out out --restart --steps 1 {SMALL}")
    assert os.listdir("out") == [model.name] and model.read_text() == "old"


def test_validation_keeps_the_best_model_not_the_last(run):
    """The validation labels are the opposite of the training labels, so learning makes them worse."""
    x = noise(2, 20, 20)
    for name, pixels in ("x", x), ("same", x // 125), ("opposite", 1 - x // 125):
        save(f"{name}.tif", pixels)
    run(
        f"train x.tif same.tif --segment --validation x.tif opposite.tif "
        f"--steps 30 {SMALL} --validate-every 1"
    )
    best, last = (tg.load(f"msd-output/{name}.safetensors")["weights"] for name in ("model", "checkpoint"))
    assert abs(best["weight"]).max().item() < 0.03 < 0.2 < abs(last["weight"]).max().item()


@pytest.mark.parametrize("ndim, orientations", [(2, 8), (3, 16)])
def test_patches_take_every_orientation_and_keep_pairs_together(ndim, orientations):
    image = np.arange(3.0**ndim).reshape((3,) * ndim)
    save("x.tif", image), save("y.tif", np.where(image < 4, -image, np.nan))
    data = samples.survey([pairs("x.tif", "y.tif")] * 2, False, None)
    x, target, counts = Sampler(1, 1, ndim, 3, 200, True).draw(data.training, RNG(0))
    assert len(np.unique(x, axis=0)) == orientations
    assert (counts == (x < 4)).all() and (target == -x * counts).all()
    assert (Sampler(1, 1, ndim, 3, 20, False).draw(data.training, RNG(0)).x == image).all()


def test_a_3d_network_learns_what_only_depth_shows(run, device):
    volume = noise(12, 14, 14, dtype="float32")
    following = np.concatenate([volume[1:], volume[-2:-1]])  # as the network mirrors it
    with h5py.File("both.h5", "w") as file:
        file["scan/raw"], file["scan/next"] = volume, following
    with pytest.raises(
        SystemExit, match=r"scan/next: \(12, 14, 14\).*\n.*scan/raw.*\n.*--target-dataset NAME"
    ):
        run("train both.h5 both.h5 --dataset scan/raw")
    options = "--ndim 3 --depth 4 --dilations 1 --patch 8 --batch 1 --lr 0.05 --steps 300 --no-augment"
    run(f"train both.h5 both.h5 --dataset scan/raw --target-dataset /scan/next {options}")
    run("predict msd-output both.h5 --dataset scan/raw --tile 5")
    with h5py.File("msd-results/both.h5") as file:
        assert (file["scan/raw"][:-1] - following[:-1]).std() < 0.25 * volume.std()


@pytest.mark.parametrize("options", ["", "--ndim 3 --batch 1 --dilations 1 --steps 400", "--slices 3"])
def test_noisy_slices_alone_teach_it_to_denoise_around_nan(options, run, device):
    y, x = np.indices((32, 32))
    clean = np.array([np.sin(x / 5 + z / 9) + np.cos(y / 6) for z in range(6)], "float32")
    clean[:, np.hypot(y - 16, x - 16) > 16] = np.nan
    save("noisy.tif", noisy := clean + RNG(0).normal(0, 0.5, clean.shape).astype("float32"))
    run(f"train noisy.tif --self-supervised {SMALL} --steps 150 --validate-every 50 {options}")
    run("predict msd-output noisy.tif")
    result = tifffile.imread("msd-results/noisy.tif")
    assert (np.isnan(result) == np.isnan(clean)).all()
    assert np.nanstd(result - clean) < 0.5 * np.nanstd(noisy - clean)


def test_neighbor2neighbor_has_the_papers_loss(backend):
    net, x = tg.nn.MSDNet(1, 1, 2), RNG(0).normal(size=(2, 1, 7, 7)).astype("float32")
    net.weight.assign(tg.randn(1, 3))
    task = losses.Neighbor2Neighbor()
    arrays = task.arrays(Patches(x, x, np.ones(x.shape, bool)), RNG(1))
    places = [np.divmod(each[:, 0].reshape(2, 3, 3), 7) for each in arrays[-2:]]
    assert all((np.array(each).swapaxes(0, 1) // 2 == np.indices((3, 3))).all() for each in places)
    assert (abs(np.subtract(*places)).sum(0) == 1).all()

    def pick(images, which):
        return images[(np.arange(2)[:, None, None], 0, *places[which])][:, None]

    full = net(tg.tensor(x)).numpy()
    error = net(tg.tensor(pick(x, 0))).numpy() - pick(x, 1)
    expected = (error**2).mean() + 2 * 0.25 * ((error - pick(full, 0) + pick(full, 1)) ** 2).mean()
    assert task.loss(net, 0.25, *map(tg.tensor, arrays)).item() == pytest.approx(expected, 1e-4)


def test_training_holds_only_a_part_of_a_stack(run, monkeypatch):
    monkeypatch.setattr(volumes, "_BAND_PIXELS", 2**15)
    save("x.tif", stack := np.tile(noise(1, 600, 600, dtype="float32"), (20, 1, 1)))
    save("y.tif", (stack > 100).astype("uint8"))
    run(f"train x.tif y.tif --segment {SMALL} --steps 1 --out warm")
    tracemalloc.start()
    try:
        run(f"train x.tif y.tif --segment {SMALL} --steps 5")
        assert tracemalloc.get_traced_memory()[1] < stack.nbytes / 6
    finally:
        tracemalloc.stop()


@pytest.fixture
def example(monkeypatch, capsys):
    def run(command):
        monkeypatch.setattr(sys, "argv", ["msd.py", *command.split()])
        runpy.run_path(str(ROOT / "examples/msd.py"), run_name="__main__")
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "name, inputs, rest",
    [
        ("regression", "noisy.tif", "clean.tif"),
        ("segmentation", "scans.tif", "labels.tif --segment --slices 3 --unlabelled 7"),
    ],
)
def test_the_files_of_version_0_1_predict_and_resume(name, inputs, rest, example, device):
    """That version trained for 40 steps with these options, and wrote its result beside the model."""
    shutil.copytree(ROOT / "tests/saved/msd-0.1.0", ".", dirs_exist_ok=True)
    example(f"predict {name} {inputs}")
    assert_close(tifffile.imread(f"msd-results/{inputs}"), tifffile.imread(f"{name}/{inputs}"), 1e-5)
    command = f"train {inputs} {rest} --out {name} --depth 3 --dilations 2 --patch 12 --lr 0.03"
    original = Path(inputs).read_bytes()
    save(inputs, tifffile.imread(inputs) // 2)
    with pytest.raises(SystemExit, match="differs in data"):
        example(f"{command} --steps 50")
    Path(inputs).write_bytes(original)
    assert "resuming from step 40" in example(f"{command} --steps 50")
    assert "resuming from step 50" in example(f"{command} --steps 51")


def test_the_example_keeps_its_names_and_writes_tiff(example):
    save_all("in/{}.png", noise(2, 9, 9))
    example(f"train in in {SMALL} --steps 1")
    given = {"model": Path("msd-output"), "inputs": Path("in"), "out": Path("results"), "overwrite": False}
    found = runpy.run_path(str(ROOT / "examples/msd.py"))
    found["run_prediction"](Namespace(**given, segment=False, slices=None, device=None))
    assert sorted(os.listdir("results")) == ["0.tif", "1.tif"] and found["DEFAULTS"]["depth"] == (100, 40)


def test_a_missing_extra_is_named():
    save("x.tif", GREY)
    code = "import sys; sys.modules['tifffile'] = None; from tapegraph.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *["msd", "train", "x.tif", "x.tif"]]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 1
    assert done.stderr.endswith('error: this needs tifffile: pip install "tapegraph[imaging]"\n')


def test_predict_takes_an_msdnet_file(example, device):
    run = example
    from tests.nn.test_msdnet_files import contents, expected_output, write

    values, x = contents(), noise(2, 13, 17, dtype="float32") / 250
    write("net.checkpoint", values, "checkpoint")
    save("x.tif", x, imagej=True, metadata={"axes": "CYX"})
    run("predict net.checkpoint x.tif")
    assert_close(np.moveaxis(tifffile.imread("msd-results/x.tif"), -1, 0), expected_output(values, x), 1e-5)
    with pytest.raises(SystemExit, match="--overwrite"):
        run("predict net.checkpoint x.tif --segment")
    run("predict net.checkpoint x.tif --segment --overwrite")
    assert (tifffile.imread("msd-results/x.tif") == expected_output(values, x).argmax(0)).all()


@pytest.mark.parametrize(
    "inputs, targets",
    [
        ("a2.png a10.png a100.png", "A002.tif A010.TIFF A100.png"),
        ("cat.png dog.png dog2.png", "cat_mask.png dog_mask.png dog2_mask.png"),
        ("x_1_ch0.tif x_2_ch0.tif x_11_ch0.tif", "gt1.tif gt2.tif gt11.tif"),
        ("left1.tif right2.tif", "l1.tif r2.tif"),
        ("noisy.tif", "clean.tif"),
        ("GFP+.tif GFP-.tif", "gfp+.png gfp-.png"),
    ],
)
def test_files_pair_by_name_or_number(inputs, targets):
    for folder, own in ("in", inputs), ("out", targets):
        for number, name in enumerate(own.split()):
            save(f"{folder}/{name}", np.full((2, 2), number, "uint8"))
    slices, paired = pairs()
    for number in range(len(inputs.split())):
        assert [each.read((slice(0, 1),) * 2)[0].item() for each in (slices[number], paired[number])] == [
            number
        ] * 2


@pytest.mark.parametrize(
    "spoil, options, message",
    [
        (lambda: Path("out/t1.tif").unlink(), "", r"inputs with no target, in in: s1\.tif\n.*--sparse"),
        (lambda: save("out/t7.png", GREY), "", r"targets with no input, in out: t7\.png"),
        (lambda: save("in/preview.png", GREY), "", r"no target, in in: preview\.png\n"),
        (lambda: save("in/s01.png", GREY), "", r"same name and number: s0?1\..*, s0?1\."),
        (lambda: save("out/t1.tif", GREY[:4]), "", r"s1\.tif is 6x5 and out/t1\.tif is 6x4"),
        (lambda: save("out/t1.tif", noise(2, 5, 6)), "", r"1 image \(6x5, 1 ch.*t1\.tif has 2"),
        (lambda: Path("in/s1.tif").write_bytes(b""), "", r"cannot read in/s1\.tif"),
        (lambda: save("in/s1.tif", GREY.astype("u2")), "", r"s2\.tif is uint8 and in/s1\.tif is uint16"),
        (lambda: save_all("in/s{}.tif", np.full((3, 5, 6), np.nan)), "", "where the input has a value"),
        (lambda: save_all("out/t{}.tif", np.ones((3, 5, 6), "uint8")), "--segment", "two classes"),
        (lambda: save_all("out/t{}.tif", np.ones((3, 5, 6))), "--unlabelled 1", "no pixel is labelled"),
        (lambda: None, "--lr 1e30 --steps 20", "lower --lr"),
    ],
)
def test_bad_data_gets_a_message_that_names_the_files(spoil, options, message, run):
    save_all("in/s{}.tif", noise(3, 5, 6))
    save_all("out/t{}.tif", noise(3, 5, 6))
    spoil()
    with pytest.raises(SystemExit, match=message), np.errstate(all="ignore"):
        run(f"train in out {SMALL} {options}")


@pytest.mark.parametrize(
    "inputs, targets, expected",
    [
        ("A_0 A_1 B_0 B_1", "B_0_mask B_1_mask", "B_0 B_1"),
        ("scan2_002 scan2_003 scan2_004", "mask_3", "scan2_003"),
        ("A_1 A_2 B_3", "B_1 B_2 A_3", None),
    ],
)
def test_sparse_targets_find_their_inputs_and_never_another_samples(inputs, targets, expected):
    paths = [[Path(f"{name}.png") for name in each.split()] for each in (inputs, targets)]
    if expected is None:
        with pytest.raises(ValueError, match="do not pair up"):
            names.match(*paths, True)
    else:
        assert {a.stem: b.stem for a, b in names.match(*paths, True).items()} == dict(
            zip(expected.split(), targets.split(), strict=True)
        )


def test_neighbours_stay_within_a_volume(run):
    for number, name in enumerate(["v1_z0", "v1_z1", "v1_z2", "v2_z0", "v2_z1", "v2_z3"]):
        save(f"in/{name}.tif", np.full((9, 9), number, "uint8"))
    save(
        "times.tif",
        np.indices((6, 9, 9), "uint8")[0].reshape(2, 3, 9, 9),
        imagej=True,
        metadata={"axes": "TZYX"},
    )
    for source in "in", "times.tif":
        assert inputs_of(source, 5)[[1, 3], :, 0, 0].tolist() == [[0, 0, 1, 2, 2], [3, 3, 3, 4, 5]]
    output = run(f"train in in --slices 3 --steps 1 {SMALL}")
    assert "to start at v2_z0.tif\n" in output and "uneven before v2_z3.tif\n" in output


@pytest.mark.parametrize("count", [1, 10])
def test_validation_never_takes_a_whole_class(count):
    labels = np.zeros((count, 10, 10), "uint8")
    labels[count // 2, -1] = 1
    save_all("in/{}.png", labels)
    save_all("out/{}.png", labels)
    data = labelled()
    assert [sum(s.counts[1] for s in part.samples) for part in (data.training, data.validation)] == [9, 1]


def test_held_out_pixels_are_not_trained_on(monkeypatch):
    monkeypatch.setattr(volumes, "_BAND_PIXELS", 30)
    save("in/a.png", labels := noise(20, 10) % 2), save("out/a.png", labels)
    data, area = labelled(), (slice(0, 20), slice(0, 10))
    kept, held = (part.samples[0].labels(data.targets, area)[1] for part in (data.training, data.validation))
    assert (kept != held).all()
    for value in 0, 1:
        own = np.flatnonzero(labels == value)
        assert np.flatnonzero(held & (labels == value)).tolist() == own[-(len(own) // 10) :].tolist()


def test_labels_from_a_paint_program():
    indices = noise(20, 20) % 3
    save_all("in/{}.png", [indices, indices])
    save_all("out/{}.png", [np.array([[*BLACK, 0], [*BLACK, 255], [*RED, 255]], "uint8")[indices]] * 2)
    data = labelled()
    assert (data.targets.read(pairs().targets[0], (slice(0, 20),) * 2)[1] == (indices > 0)).all()
    for name in "out/0.png", "out/1.png":
        save_indexed(name, indices, [BLACK, RED, GREEN])
    assert sorted(labelled(tuple(RED)).classes.ravel()) == [0, 2]
    with pytest.warns(UserWarning, match="no pixel.*--unlabelled"):
        labelled((255,))
    save_indexed("out/1.png", indices, [BLACK, GREEN, RED])
    with pytest.raises(ValueError, match=r"label \d .* out/0\.png, but .* out/1\.png"):
        labelled()


MASK = noise(20, 20) % 2


def test_a_palette_mask_and_its_rgb_copy_have_the_same_classes():
    save_all("in/{}.png", [MASK, MASK])
    save_indexed("out/0.png", MASK, [BLACK, RED]), save("out/1.png", np.array([BLACK, RED], "uint8")[MASK])
    assert sorted(labelled().classes.tolist()) == [BLACK, RED]


@pytest.mark.parametrize(
    "write",
    [
        lambda name: save_indexed(name, MASK, [BLACK, [255] * 3]),
        lambda name: save(name, MASK.astype("uint16") * 65535),
        lambda name: save(name, np.array([BLACK, RED], "uint8")[MASK]),
    ],
)
def test_one_label_in_two_encodings_names_both_files(write):
    save_all("in/{}.png", [MASK, MASK])
    save("out/0.png", 255 * MASK), write("out/1.png")
    with pytest.raises(ValueError, match=r"out/0\.png has the label .* out/1\.png has .* one class"):
        labelled()


@pytest.mark.parametrize(
    "values, transparency",
    [
        (np.array([0, 1, 255], "uint8"), 255),
        (np.array([0, 1, 65535], "uint16"), 65535),
        (np.array([BLACK, RED, GREEN], "uint8"), tuple(GREEN)),
    ],
)
def test_a_transparent_value_is_no_class(values, transparency):
    save("in/a.png", MASK), save("out/a.png", values[noise(20, 20) % 3], transparency=transparency)
    assert sorted(labelled().classes.tolist()) == values[:2].reshape(2, -1).tolist()


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_results_have_the_labels_palette(suffix, run):
    indices, palette = noise(20, 20) % 3, [BLACK, RED, GREEN]
    save(f"in/a.{suffix}", 80 * indices), save_indexed("out/a.png", indices, palette)
    run(f"train in out --segment --steps 150 {SMALL}")
    run("predict msd-output in")
    with Image.open(f"msd-results/a.{suffix}") as result:
        assert (np.asarray(result) == indices).all() and result.getpalette()[:9] == np.ravel(palette).tolist()


@pytest.mark.parametrize(
    "options, message",
    [
        ("x.tif", "give the targets .* --self-supervised"),
        ("x.tif x.tif --self-supervised", "noisy images alone"),
        ("x.tif x.tif --ndim 3", "needs volumes"),
        ("x.tif x.tif --ndim 3 --slices 3", "--slices is for a 2-D network"),
        ("x.tif x.tif --axes ZYX", r"names 3 axes, but x\.tif has the shape \(5, 6\)"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, run):
    save("x.tif", GREY)
    with pytest.raises(SystemExit, match=message):
        run(f"train {options}")


def test_two_runs_do_not_train_in_one_folder(run):
    save("a.tif", noise(5, 20, 20))
    Path("msd-output").mkdir()
    with holding(Path("msd-output"), ""), pytest.raises(SystemExit, match="another run is training"):
        run(f"train a.tif a.tif {SMALL} --steps 1")
    assert "of the axes ZYX (5, 20, 20)" in run(f"train a.tif a.tif {SMALL} --steps 1")


def test_noisy_images_of_nothing_but_nan_are_named(run):
    save("a.tif", np.full((20, 20), np.nan, "f4"))
    with pytest.raises(SystemExit, match="nothing but NaN"):
        run(f"train a.tif --self-supervised {SMALL}")

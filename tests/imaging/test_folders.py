"""Folders as microscopes and reconstruction programs write them: a file for each slice and channel."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tapegraph.imaging import names
from tests.imaging.support import SMALL, inputs_of, new_model, noise, save, save_all, save_indexed
from tests.support.helpers import assert_close

CELLS = noise(2, 3, 2, 20, 20)  # TZCYX


def save_cells():
    for t, z, c in np.ndindex(CELLS.shape[:3]):
        save(f"in/cells_t{t}_z{z}_c{c + 1}.tif", CELLS[t, z, c])


@pytest.mark.parametrize(
    "volumes",
    [
        "s9 s10 s11",
        "a a1 a2 | b1 b2",
        "Series1_z0_ch00 Series1_z1_ch00 | Series2_z0_ch00 Series2_z1_ch00",
        "scan1_0_16bit scan1_1_16bit | scan2_0_16bit scan2_1_16bit",
        "t1_z1_c1 t1_z2_c1 | t2_z1_c1 t2_z2_c1 | t1_z1_c2 t1_z2_c2 | t2_z1_c2 t2_z2_c2",
        "z1_t1 z2_t1 | z1_t2 z2_t2",
        "z1_t1 z1_t2 z1_t3",
        "s_0_C0 s_1_C0 | s_0_C1 s_1_C1",
        "img7_z0_1530 img8_z1_1510 img9_z2_1520",
        " ".join(f"c{n}" for n in range(20)),
    ],
)
def test_the_names_say_which_slices_are_neighbours(volumes):
    paths = names.in_order([Path(f"{name}.tif") for name in volumes.replace("|", "").split()])
    found = [" ".join(path.stem for path in each) for each in names.volumes(paths)]
    assert sorted(found) == sorted(volumes.split(" | "))


@pytest.mark.parametrize(
    "files, marks",
    [
        ("C1-cells C2-cells", "C1 C2"),
        ("img_channel000_position000_z000 img_channel001_position000_z000", "channel000 channel001"),
        ("r01c01f01-ch1sk1 r01c01f01-ch2sk1 r01c02f01-ch1sk1", "ch1 ch2"),
        ("plate_w1DAPI_s1 plate_w2GFP_s1", "w1DAPI w2GFP"),
        ("rec1 rec2", ""),
        ("z0_ch00 z1_ch00", ""),
    ],
)
def test_names_that_look_like_channels(files, marks):
    assert names.channels_in([Path(f"{name}.tif") for name in files.split()]) == marks.split()


def test_channels_that_are_not_joined_get_a_warning_and_keep_apart_in_3d(run):
    save_cells()
    net = new_model(ndim=3)
    assert "give --channels c1,c2\n" in run("predict net in")
    for t, c in np.ndindex(2, 2):
        result = [tifffile.imread(f"msd-results/cells_t{t}_z{z}_c{c + 1}.tif") for z in range(3)]
        assert_close(np.array(result), net(CELLS[None, t, :, c])[0], 1e-5)


@pytest.mark.parametrize("ndim", [2, 3])
def test_channels_are_joined_in_the_order_given(ndim, run):
    save_cells()
    net, x = new_model(2, 2, ndim), CELLS[1, :, ::-1]
    assert "wrote 6 files" in run("predict net in --channels c2,c1")
    result = np.array([tifffile.imread(f"msd-results/cells_t1_z{z}_c2.tif") for z in range(3)])
    assert_close(result, net(x) if ndim == 2 else net(x.swapaxes(0, 1)).swapaxes(0, 1), 1e-5)


def test_a_mark_is_a_whole_word_and_number_and_a_channels_colour_is_not_applied():
    for value, name in enumerate(["ch1", "ch2", "ch12"]):
        save_indexed(f"in/{name}_batch1.png", np.full((4, 4), value, "uint8"), [[0, n, 0] for n in (5, 6, 7)])
    assert inputs_of("in", channels=("ch2", "ch1"))[:, :, 0, 0].tolist() == [[1, 0]]


def test_it_trains_on_joined_channels(run):
    save_cells()
    for t, z in np.ndindex(2, 3):
        save(f"masks/mask_t{t}_z{z}.png", np.uint8(CELLS[t, z, 1] > 125))
    run(f"train in masks --segment --channels c1,c2 --steps 100 {SMALL}")
    run("predict msd-output in --channels c1,c2")
    assert (inputs_of("msd-results").reshape(2, 3, 20, 20) == (CELLS[:, :, 1] > 125)).mean() > 0.95
    output = run(f"train in in --channels c1 --target-channels c2,c1 --steps 1 --restart {SMALL}")
    assert "z0_c1.tif: 20x20, 1 channel," in output and "z0_c2.tif: 20x20, 2 channels," in output


def test_a_channel_that_is_missing_or_unlike_the_others_is_named(run):
    save_cells(), new_model(2)
    with pytest.raises(SystemExit, match="--channels ch1,ch2 must be parts of the files' names"):
        run("predict net in --channels ch1,ch2")
    os.remove("in/cells_t0_z1_c1.tif"), save("in/cells_t1_z2_c2.tif", noise(20, 19))
    with pytest.raises(SystemExit, match=r"cannot read in/cells_t0_z1_c1.*\n.*t1_z2_c2\.tif is .*\(20, 19\)"):
        run("predict net in --channels c1,c2")
    save("in/cells_t0_z1_c1.tif", CELLS[0, 1, 0]), save("in/cells_t1_z2_c2.tif", CELLS[1, 2, 1])
    assert "wrote 2 files" in run("predict net in --channels c1,c2")


def test_a_pattern_picks_files_and_targets_may_lie_among_the_inputs(run):
    save_all("data/img{}.tif", x := noise(3, 20, 20) // 4), save_all("data/img{}_masks.tif", x // 32)
    assert "each input is its own target" in run(f"train data data --segment --steps 1 {SMALL}")
    output = run(f"train data data/*_masks.tif --segment --steps 1 --restart {SMALL}")
    assert "3 pairs" in output and "classes [0, 1]," in output and "warning" not in output
    run("predict msd-output data/img[12].tif")
    assert sorted(os.listdir("msd-results")) == ["img1.tif", "img2.tif"]
    with pytest.raises(SystemExit, match=r"data/\*\.png has no TIFF"):
        run("predict msd-output data/*.png")

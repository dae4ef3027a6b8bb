"""`python -m tapegraph msd predict`: tiles, NaN, kills, caps on memory, and ranks."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr

from benchmarks import imaging as benchmark
from tapegraph import files, nn
from tapegraph.imaging import memory
from tapegraph.imaging.tiling import tiles
from tests.distributed.test_distributed import ROOT, launch
from tests.imaging.support import inputs_of, new_model, noise, save, save_all
from tests.support.helpers import assert_close

VOLUME = noise(6, 70, 80, dtype="float32")


def write(name):
    if name.endswith(".h5"):
        with h5py.File(name, "w") as file:
            file["data"] = VOLUME
    elif name.endswith(".zarr"):
        zarr.create_array(name, data=VOLUME)
    elif name.endswith(".tif"):
        save(name, VOLUME)
    else:
        save_all(f"{name}/{{}}.tif", VOLUME)


def result_of(name):
    return inputs_of(f"msd-results/{name}" if "." in name else "msd-results")


@pytest.mark.parametrize("name", ["a.tif", "folder"])
def test_a_3d_network_is_tiled_in_depth_too(name, run, backend):
    write(name)
    net = new_model(ndim=3)
    assert "warning" not in run(f"predict net {name} --tile 40")
    assert_close(result_of(name)[:, 0], net(VOLUME[None])[0], 1e-5)
    save("deep.tif", deep := noise(30, 9, 9))
    run("predict net deep.tif --tile 7 --out deep")
    assert_close(tifffile.imread("deep/deep.tif"), net(deep[None])[0], 1e-5)


def test_a_short_margin_is_announced(run, monkeypatch):
    write("a.tif")
    net = new_model()
    assert "margin of 3 pixels is less than the 4 " in run("predict net a.tif --tile 32 --margin 3")
    assert abs(result_of("a.tif") - net(VOLUME[:, None])).max() > 0.1
    monkeypatch.setattr(memory, "free_on_host", lambda: 40_000)
    save("b.tif", VOLUME[0, :20, :20])
    assert "needs more memory than is free" in run("predict net b.tif --device cpu")
    monkeypatch.setattr(memory, "free_on_host", lambda: 10)
    with pytest.raises(SystemExit, match="out of memory"):
        run("predict net b.tif --overwrite")


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_nan_stays_and_does_not_spread(dtype, run, backend):
    x = VOLUME.copy()
    x[1, :20, :30], x[4] = np.nan, np.nan
    save("a.tif", x)
    net = new_model(slices=3, dtype=dtype)
    run("predict net a.tif --tile 32")
    around = np.stack([x[[0, 0, 1, 2, 3, 4]], x, x[[1, 2, 3, 4, 5, 5]]], 1)
    filled = np.nan_to_num(np.where(np.isnan(around), x[:, None], around), nan=125)
    expected = np.where(np.isnan(x), np.nan, net(filled)[:, 0])
    np.testing.assert_allclose(tifffile.imread("msd-results/a.tif"), expected, atol=1e-2)


@pytest.mark.parametrize(
    "dtype, unlabelled, value", [("uint8", None, 254), ("uint8", [7], 7), ("f4", None, np.nan)]
)
def test_where_the_input_is_nan_there_is_no_class(dtype, unlabelled, value, run, backend):
    save("a.tif", x := np.where(VOLUME[0] < 20, np.float32("nan"), VOLUME[0]))
    classes = np.array([[0], [255]])
    net = new_model(1, 2, classes=classes, dtype=dtype, unlabelled=unlabelled and np.array(unlabelled))
    assert f"has no value, the result is {value}" in run("predict net a.tif")
    expected = np.where(np.isnan(x), value, 255 * net(np.nan_to_num(x, nan=125)[None]).argmax(0))
    np.testing.assert_array_equal(tifffile.imread("msd-results/a.tif"), expected)


def test_it_goes_past_a_bad_file_and_never_writes_on_an_input(run):
    save_all("in/{}.tif", VOLUME[:4])
    save("in/2.tif", VOLUME[2], compression="zlib")
    Path("in/1.tif").write_text("no image")
    Path("in/2.tif").write_bytes(Path("in/2.tif").read_bytes()[:-99] + bytes(99))
    new_model()
    with pytest.raises(SystemExit, match=r"for 1\.tif, 2\.tif:\n  cannot read in/1.*\n  cannot read in/2"):
        run("predict net in")
    assert sorted(os.listdir("msd-results")) == [".in.unfinished", "0.tif", "3.tif"]
    with pytest.raises(SystemExit, match=r"0\.tif exists"):
        run("predict net in --float")
    Path("msd-results/0.tif").chmod(0o444)
    with pytest.raises(SystemExit, match="write-protected"):
        run("predict net in --float --overwrite")
    assert sorted(os.listdir("msd-results")) == [".in.unfinished", "0.tif", "3.tif"]
    Path("links").mkdir()
    Path("links/0.tif").symlink_to("../in/0.tif")
    with pytest.raises(SystemExit, match="holds the inputs"):
        run("predict net links --out in --overwrite")
    new_model(slices=3)
    with pytest.raises(SystemExit, match="neighbours need it"):
        run("predict net in --out other")


@pytest.fixture
def calls(monkeypatch):
    """Counts the network's calls, and presses Ctrl-C in the one that `limit` numbers."""
    forward = nn.MSDNet.forward
    monkeypatch.setattr(tiles, "_CPU_PIXELS", 1)  # so a tile has one slice
    monkeypatch.setattr(tiles, "_GPU_PIXELS", 1)

    def counting(self, x):
        counting.made += 1
        if counting.made == counting.limit:
            raise KeyboardInterrupt
        return forward(self, x)

    counting.made, counting.limit = 0, None
    monkeypatch.setattr(nn.MSDNet, "forward", counting)
    return counting


@pytest.mark.parametrize("name", ["a.tif", "a.h5", "a.zarr", "folder"])
def test_an_interrupted_run_shows_no_half_result_and_resumes(name, run, calls):
    write(name)
    expected, command = new_model()(VOLUME[:, None]), f"predict net {name} --tile 32"
    calls.made, calls.limit = 0, 23
    with pytest.raises(SystemExit):
        run(command)
    shown = [each for each in sorted(os.listdir("msd-results")) if not each.startswith(".")]
    assert shown == (["0.tif", "1.tif"] if name == "folder" else [])
    calls.made, calls.limit = 0, None
    assert "resuming" in run(command) and 54 - 22 <= calls.made <= 54 - 20
    assert_close(result_of(name), expected, 1e-5)
    assert not list(Path("msd-results").glob(".*"))


def test_a_volume_of_many_files_is_resumed_while_it_is_dealt_out(run, calls, monkeypatch):
    save_all("in/{}.png", x := noise(6, 20, 20))
    expected, replace = new_model(ndim=3, dtype="uint8")(x[None])[0].clip(0, 255), Path.replace

    def interrupted(self, target):
        if Path(target).name == "3.png":
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", interrupted)
        run("predict net in")
    calls.made = 0
    assert "wrote 6 files" in run("predict net in") and calls.made == 0
    assert abs(result_of("in")[:, 0] - expected).max() < 0.501


@pytest.mark.parametrize("slices, redone", [(1, 1), (3, 3)])
def test_after_a_bad_file_is_fixed_only_the_missing_results_are_made(slices, redone, run, calls):
    write("folder")
    net = new_model(slices=slices)
    save("folder/2.tif", VOLUME[2], compression="zlib")
    Path("folder/2.tif").write_bytes(Path("folder/2.tif").read_bytes()[:-99] + bytes(99))
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"cannot read folder/2\.tif.*\n.*the same command"):
            run("predict net folder --tile 80")
    save("folder/2.tif", VOLUME[2])
    calls.made = 0
    assert f"wrote {redone} file" in run("predict net folder --tile 80") and calls.made == redone
    padded = np.pad(VOLUME, [(slices // 2,) * 2, (0, 0), (0, 0)], "edge")
    assert_close(result_of("folder"), net([padded[z : z + slices] for z in range(6)]), 1e-5)
    assert not list(Path("msd-results").glob(".*"))


def test_a_result_that_was_replaced_since_is_not_taken_as_done(run):
    Path("in").mkdir(), write("in/a.zarr"), write("in/b.h5"), new_model()
    Path("in/c.h5").touch()
    for _ in range(2):
        with pytest.raises(SystemExit, match=r"no result for c\.h5:"):
            run("predict net in")
    os.utime("msd-results/b.h5", (time.time() + 1,) * 2)
    with pytest.raises(SystemExit, match=r"b\.h5 exists"):
        run("predict net in")


def test_files_that_join_a_folder_can_be_done_alone(run, calls):
    save_all("folder/{}.tif", VOLUME[:4])
    net = new_model()
    run("predict net folder")
    write("folder")
    with pytest.raises(SystemExit, match="--skip-existing"):
        run("predict net folder")
    calls.made = 0
    assert "wrote 2 files" in run("predict net folder --tile 80 --skip-existing") and calls.made == 2
    assert_close(result_of("folder"), net(VOLUME[:, None]), 1e-5)


@pytest.mark.parametrize("change", ["model", "input", "tile"])
def test_tiles_of_another_run_are_not_kept(change, run, calls):
    write("a.tif")
    net, x, tile = new_model(), VOLUME, 32
    calls.limit = 23
    with pytest.raises(SystemExit):
        run("predict net a.tif --tile 32")
    if change == "model":
        net = new_model(dilations=[2, 1])
    elif change == "input":
        save("a.tif", x := VOLUME[::-1])
    else:
        tile = 40
    assert "resuming" not in run(f"predict net a.tif --tile {tile}")
    assert_close(result_of("a.tif"), net(x[:, None]), 1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="needs locks on folders")
def test_two_runs_do_not_write_one_result(run):
    write("a.tif"), new_model()
    (work := Path("msd-results/.a.tif.unfinished")).mkdir(parents=True)
    with files.holding(work, ""), pytest.raises(SystemExit, match="another run is writing"):
        run("predict net a.tif")


DYING = """
import glob, os, time, tapegraph as tg
from tapegraph.cli.main import main
from tapegraph.imaging.prediction import unfinished
tg.imaging.tiling.tiles._CPU_PIXELS = 1
unfinished._SECONDS_BETWEEN_NOTES, forward, calls = 0, tg.nn.MSDNet.forward, iter(range(99))
def dying(self, x):
    if next(calls) == 20:
        while not any(map(os.path.getsize, glob.glob("msd-results/.*/*/done.0"))):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    return forward(self, x)
tg.nn.MSDNet.forward = dying
main()
"""


def start(ranks, *arguments):
    return launch(ranks, *arguments, folder=Path.cwd(), PYTHONPATH=str(ROOT))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_is_resumed_by_two_ranks():
    write("a.h5")
    net, arguments = new_model(), ["msd", "predict", "net", "a.h5", "--tile", "32"]
    assert start(0, "-c", DYING, *arguments).returncode == -signal.SIGKILL
    assert os.listdir("msd-results") == [".a.h5.unfinished"]
    done = start(2, "-m", "tapegraph", *arguments)
    assert re.fullmatch(r"resuming, with 0 files and \d+ tiles? done\nwrote 1 file to .*\n", done.stdout), (
        done
    )
    assert_close(result_of("a.h5"), net(VOLUME[:, None]), 1e-5)


COUNTING = """
import os, sys, tapegraph as tg
from tapegraph.cli.main import main
from tapegraph.imaging.tiling import tiles
forward, tiles._CPU_PIXELS = tg.nn.MSDNet.forward, 1
def counting(self, x):
    with open(f"calls.{os.getpid()}", "a") as file:
        file.write("x")
    return forward(self, x)
tg.nn.MSDNet.forward = counting
sys.exit(main())
"""


@pytest.mark.parametrize("name", ["a.zarr", pytest.param("many", marks=pytest.mark.slow)])
def test_ranks_share_the_tiles(name):
    x = np.concatenate([VOLUME, VOLUME[:2]]) if name == "many" else VOLUME
    save_all("many/{}.tif", x) if name == "many" else write(name)
    net = new_model()
    done = start(2, "-c", COUNTING, "msd", "predict", "net", name, "--tile", "32")
    assert done.returncode == 0, done.stderr
    assert [each.stat().st_size for each in Path().glob("calls.*")] == [9 * len(x) // 2] * 2
    assert_close(result_of(name), net(x[:, None]), 1e-5)


CAPPED = """
import resource, sys, psutil, tifffile
from tapegraph.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 350 * 2**20,) * 2)
sys.exit(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_the_default_tile_fits_under_ulimit():
    """With its margin of 120 this image would be one tile, for which the network needs 400 MiB."""
    save("a.tif", noise(1800, 1800))
    new_model(dilations=[40])
    done = start(0, "-c", CAPPED, "msd", "predict", "net", "a.tif")
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_the_benchmark_of_speed_runs(backend, capsys):
    benchmark.main(["speed", "--gib", "1e-4", "--side", "64", "--depth", "2", "--folder", "."])
    assert re.search(r"\d+% of the (network|disk)'s speed", capsys.readouterr().out) and not os.listdir()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
def test_ten_times_the_slices_take_no_more_memory(capsys):
    benchmark.main(["memory", "--gib", "0.2", "--side", "512", "--depth", "1"])
    few, many = (float(line.split()[5]) for line in capsys.readouterr().out.splitlines()[2:4])
    assert many < few + 20  # in MiB, where the stacks differ by 180

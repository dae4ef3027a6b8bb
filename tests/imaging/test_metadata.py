"""What a result keeps besides the axes: calibration, channels, coordinates and small matrices."""

import json
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import tapegraph as tg
from tests.imaging.support import SMALL, inputs_of, new_model, noise, save
from tests.support.helpers import assert_close

X = noise(3, 2, 20, 20, dtype="uint16")  # ZCYX


def shift_targets():
    """Make the saved model one whose targets were much brighter than its inputs."""
    state = tg.load("net")
    state["weights"]["out_shift"] = state["weights"]["out_shift"] + 1000
    tg.save("net", state)


def test_a_denoised_imagej_stack_keeps_its_calibration_of_values_and_its_colours(run):
    """This is how ImageJ saves signed pixels. Without the function, each would be 32768 too high."""
    luts = [np.outer(colour, np.arange(256)).astype("uint8") for colour in ([0, 1, 1], [1, 0, 1])]
    kept = {"cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "HU", "mode": "composite", "Labels": list("abcdef")}
    metadata = {"axes": "ZCYX", "LUTs": luts, "Info": "63× oil", **kept}  # noqa: RUF001
    save("a.tif", X + 32768, imagej=True, metadata=metadata)
    run(f"train a.tif --self-supervised --slices 3 --steps 1 {SMALL}")
    run("predict msd-output a.tif")
    with tifffile.TiffFile("msd-results/a.tif") as file:
        assert kept.items() <= file.imagej_metadata.items()
        assert np.array_equal(file.imagej_metadata["LUTs"], luts)
    new_model(2, 2), shift_targets()
    run("predict net a.tif --overwrite")
    with tifffile.TiffFile("msd-results/a.tif") as file:
        assert file.imagej_metadata["Info"] == metadata["Info"]
        assert not {"cf", "LUTs"} & file.imagej_metadata.keys()


def test_one_channel_keeps_its_colour_and_name_unless_it_is_segmented(run):
    green = np.outer([0, 256, 0], np.arange(256)).astype("uint16")
    channel = {"Name": "GFP", "Color": 16711935, "EmissionWavelength": 510}
    save("in/a.tif", X[:, 0], imagej=True, colormap=green, photometric=None)
    save("in/b.ome.tif", X[:, 0], metadata={"axes": "ZYX", "Channel": channel})
    for classes in None, np.array([[0], [1]]):
        new_model(1, 1 if classes is None else 2, classes=classes, dtype="uint16")
        run("predict net in --axes ZYX --overwrite")
        with tifffile.TiffFile("msd-results/a.tif") as a, tifffile.TiffFile("msd-results/b.ome.tif") as b:
            found = tifffile.xml2dict(b.ome_metadata)["OME"]["Image"]["Pixels"]["Channel"]
            assert (channel.items() <= found.items()) == (classes is None)
            assert a.pages[0].colormap is None if classes is not None else a.pages[0].colormap[1, 255] > 65000


def test_a_denoised_hdf5_or_ome_zarr_image_keeps_its_scale_of_values_and_its_channels(run):
    omero = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    pyramid = [{"axes": list("zcyx"), "datasets": [{"path": "0"}]}]
    zarr.create_group("in/a.zarr", attributes={"ome": {"multiscales": pyramid, "omero": omero}})["0"] = X
    with h5py.File("in/b.h5", "w") as file:
        file.create_dataset("x", data=X).attrs.update(axes="zcyx", scale_factor=0.5)
    new_model(2, 2)
    for is_denoiser in True, False:
        run("predict net in --overwrite")
        assert zarr.open("msd-results/a.zarr").attrs["ome"].get("omero") == (omero if is_denoiser else None)
        with h5py.File("msd-results/b.h5") as file:
            assert file["x"].attrs.get("scale_factor") == (0.5 if is_denoiser else None)
        shift_targets()


def test_zero_does_not_become_a_fill_value_which_xarray_reads_as_nan(run):
    group = zarr.create_group("a.zarr", zarr_format=2)
    group.create_array("mu", data=X[:, 0], fill_value=None, attributes={"_ARRAY_DIMENSIONS": list("zyx")})
    group.create_array("z", data=np.arange(3.0), fill_value=np.nan)
    new_model(1, 2, classes=np.array([[0], [0]]), dtype="uint8")
    run("predict net a.zarr")
    fills = [json.loads(Path(f"msd-results/a.zarr/{name}/.zarray").read_text()) for name in ("mu", "z")]
    assert [each["fill_value"] for each in fills] == [None, "NaN"]
    assert not inputs_of("msd-results/a.zarr").any()


def test_a_small_matrix_is_kept_and_not_taken_for_an_image_and_a_group_names_its_image(run):
    with h5py.File("a.nxs", "w") as file:
        file["entry/data/data"], file["entry/sample/orientation_matrix"] = X[:, 0], np.eye(3)
    net = new_model()
    run("predict net a.nxs")
    with h5py.File("msd-results/a.nxs") as file:
        assert (file["entry/sample/orientation_matrix"][()] == np.eye(3)).all()
        assert_close(file["entry/data/data"][()], net(X[:, :1])[:, 0], 1e-5)
    with h5py.File("a.nxs", "a") as file:
        file["entry/data_dark/data"] = X[:, 1]
    assert (inputs_of("a.nxs", dataset="/entry/data") == X[:, :1]).all()


def test_a_plane_of_an_ome_set_is_read_without_the_other_files_and_keeps_the_pixel_size(run):
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(3)
    )
    pixels = 'DimensionOrder="XYZCT" Type="uint16" SizeX="20" SizeY="20" SizeZ="3" SizeC="1" SizeT="1"'
    ome = (
        f'<OME UUID="urn:uuid:1"><Image><Pixels {pixels} PhysicalSizeX="0.3">{planes}</Pixels></Image></OME>'
    )
    save("z1.ome.tif", X[1, 0], description=ome, metadata=None, ome=False)
    net = new_model()
    run("predict net z1.ome.tif")
    with tifffile.TiffFile("msd-results/z1.ome.tif") as file:
        assert 'PhysicalSizeX="0.3"' in file.ome_metadata
        assert_close(file.asarray(), net(X[1:2, :1])[0, 0], 1e-5)


def save_as_micro_manager(positions):
    """Write a file for each position, with OME metadata for them all, ImageJ's, and an index of the pages."""
    files = [f"a_MMStack_Pos{number}.ome.tif" for number in range(len(positions))]
    images = "".join(
        f'<Image Name="Pos{number}"><Pixels DimensionOrder="XYCZT" Type="uint16" '
        'SizeX="20" SizeY="20" SizeC="2" SizeZ="3" SizeT="1" PhysicalSizeZ="2.5"><TiffData PlaneCount="6">'
        f'<UUID FileName="{name}">urn:uuid:{number}</UUID></TiffData></Pixels></Image>'
        for number, name in enumerate(files)
    )
    imagej = "ImageJ=1.53c\nchannels=2\nslices=3\nhyperstack=true\nspacing=2.5\n"
    summary = {"MicroManagerVersion": "2", "Frames": 1, "Positions": len(files), "SlicesFirst": False}
    summary = json.dumps(summary).encode()
    for number, (name, x) in enumerate(zip(files, positions, strict=True)):
        ome = f'<?xml version="1.0"?><OME UUID="urn:uuid:{number}">{images}</OME>'
        tags = [(271, "s", 0, imagej, True), (51123, "s", 0, '{"Camera": "a"}', True)]
        save(f"in/{name}", x, description=ome, metadata=None, ome=False, extratags=tags)
        with tifffile.TiffFile(f"in/{name}") as file:
            starts = [page.dataoffsets[0] - 162 for page in file.pages]
        data = bytearray(Path("in", name).read_bytes())
        data = data.replace(struct.pack("<2H", 271, 2), struct.pack("<2H", 270, 2), 1)  # a second description
        starts[0] = len(data)  # the first page's tags move to the end, to make room for the header
        data += data[8 : 14 + 12 * data[8]]
        header = starts[0], 54773648, len(data), 0, 0, 0, 0, 2355492, len(summary)
        data[4 : 40 + len(summary)] = struct.pack("<9I", *header) + summary
        index = [(page % 2, page // 2, 0, number, start) for page, start in enumerate(starts)]
        Path("in", name).write_bytes(data + struct.pack("<2I", 3453623, 6) + np.array(index, "<u4").tobytes())


@pytest.mark.parametrize("count", [1, 2])
def test_each_file_of_micro_manager_is_its_own_position_and_keeps_its_spacing(count, run):
    save_as_micro_manager(positions := [X, X[::-1]][:count])
    assert np.array_equal(inputs_of("in"), np.concatenate(positions))
    new_model(2, 1)
    last = f"a_MMStack_Pos{count - 1}.ome.tif"
    for source in "in", shutil.copy(f"in/{last}", "."):  # also away from the others
        run(f"predict net {source} --overwrite")
        with tifffile.TiffFile(f"msd-results/{last}") as file:
            assert file.series[0].axes == "ZYX" and 'PhysicalSizeZ="2.5"' in file.ome_metadata

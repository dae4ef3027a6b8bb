"""Files are read with their own values and axes, and results keep their form."""

import json
import os
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from tapegraph.imaging.formats import arrays
from tests.imaging.support import inputs_of, new_model, noise, save, save_indexed
from tests.support.helpers import assert_close, assert_equal

COLOUR = noise(5, 6, 3)
DEEP = 260 * COLOUR.astype("uint16") + 1
GREY, ALPHA = COLOUR[..., 0], COLOUR[..., 1:2]
VOLUME = noise(4, 40, 50, dtype="uint16")


@pytest.mark.parametrize(
    "write, expected",
    [
        (lambda f: Image.fromarray(DEEP[..., 0]).save(f, "PNG"), DEEP[..., :1]),
        (lambda f: Path(f).write_bytes(imagecodecs.png_encode(DEEP)), DEEP),
        (lambda f: Path(f).write_bytes(imagecodecs.png_encode(DEEP[..., :2].copy())), DEEP[..., :1]),
        (lambda f: Image.fromarray(np.dstack([COLOUR, ALPHA])).save(f, "PNG"), COLOUR),
        (lambda f: Image.fromarray(np.dstack([GREY, ALPHA])).save(f, "PNG"), COLOUR[..., :1]),
        (lambda f: Image.fromarray(COLOUR).quantize().save(f, "PNG"), COLOUR),
        (lambda f: Image.fromarray(COLOUR).quantize().save(f, "PNG", transparency=2), COLOUR),
        (lambda f: Image.fromarray(GREY > 99).save(f, "PNG"), 255 * (COLOUR[..., :1] > 99)),
        (lambda f: Image.fromarray(GREY > 99).save(f, "TIFF"), 255 * (COLOUR[..., :1] > 99)),
        (lambda f: Image.fromarray(COLOUR).quantize().save(f, "TIFF"), COLOUR),
        (lambda f: save(f, noise(30, 40, 5)), noise(30, 40, 5)),
        (lambda f: save(f, noise(30, 40, 5), compression="zlib"), noise(30, 40, 5)),
        (lambda f: save(f, noise(30, 40, 1), compression="zlib"), noise(30, 40, 1)),
        (lambda f: Image.fromarray(np.dstack([COLOUR, ALPHA])).save(f, "TIFF"), COLOUR),
        (lambda f: Image.fromarray(COLOUR).save(f, "TIFF", compression="tiff_lzw"), COLOUR),
        (lambda f: save(f, DEEP.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), DEEP),
        (lambda f: save(f, GREY / 7, byteorder=">", compression="zlib"), COLOUR[..., :1] / 7),
        (lambda f: save(f, GREY / 7, byteorder=">"), COLOUR[..., :1] / 7),
    ],
)
def test_a_file_is_read_with_its_own_values(write, expected):
    write("a.tif")
    assert_equal(inputs_of("a.tif")[0], expected.transpose(2, 0, 1).astype(float))


def hdf5(name, values, path="data", attrs=(), **options):
    with h5py.File(name, "a") as file:
        file.create_dataset(path, data=values, **options).attrs.update(attrs)


def appended(name, pages, **options):
    for page in pages:
        save(name, page, append=True, **options)
    save(name, pages[0, :2, :3], append=True, subfiletype=1)  # a thumbnail


def labelled_dims(name, values, labels):
    hdf5(name, values)
    with h5py.File(name, "a") as file:
        for axis, label in zip(file["data"].dims, labels, strict=True):
            axis.label = label


def frames(name, values):
    first, *rest = map(Image.fromarray, values.astype("uint8"))
    first.save(name, save_all=True, append_images=rest)


ILASTIK = json.dumps({"axes": [{"key": key} for key in "xyzc"]})
STORES = {
    "strips.tif": lambda f: save(f, VOLUME, compression="lzw", predictor=True, rowsperstrip=7),
    "tiles.tif": lambda f: save(f, VOLUME, compression="zstd", tile=(16, 32), bigtiff=True),
    "raw tiles.tif": lambda f: save(f, VOLUME, tile=(16, 16)),
    "cubes.tif": lambda f: save(f, VOLUME, tile=(3, 16, 16), volumetric=True, compression="zlib"),
    "packed.tif": lambda f: save(f, VOLUME, bitspersample=12),
    "appended.tif": lambda f: appended(f, VOLUME),
    "bare.tif": lambda f: appended(f, VOLUME, metadata=None),
    "one header.tif": lambda f: save(f, VOLUME, imagej=True, truncate=True, metadata={"axes": "ZYX"}),
    "depth last.tif": lambda f: save(f, VOLUME.transpose(1, 2, 0), metadata={"axes": "YXZ"}),
    "frames.png": lambda f: frames(f, VOLUME),
    "plain.h5": lambda f: hdf5(f, VOLUME.astype(">u2"), "a/b"),
    "chunks.h5": lambda f: hdf5(f, VOLUME, chunks=(3, 7, 9), compression="gzip"),
    "labels.h5": lambda f: labelled_dims(f, VOLUME.transpose(2, 0, 1), "xzy"),
    "exchange.h5": lambda f: hdf5(f, VOLUME.transpose(1, 0, 2), attrs={"axes": "y:theta:x"}),
    "ilastik.h5": lambda f: hdf5(f, VOLUME.T[..., None], attrs={"axistags": ILASTIK}),
    "array.zarr": lambda f: zarr.create_array(
        f, data=VOLUME.T, chunks=(9, 9, 3), dimension_names=list("xyz")
    ),
    "xarray.zarr": lambda f: zarr.create_array(
        f, name="v", data=VOLUME.T, zarr_format=2, attributes={"_ARRAY_DIMENSIONS": list("xyz")}
    ),
}


@pytest.mark.parametrize("name", STORES)
def test_any_box_is_read_and_the_result_has_the_inputs_form(name, run):
    STORES[name](path := name.replace(" ", "-"))
    assert_equal(
        inputs_of(path, area=(slice(5, 33), slice(17, 50)))[:, 0], VOLUME[:, 5:33, 17:].astype(float)
    )
    net = new_model(dtype="uint8")
    run(f"predict net {path} --tile 32")
    assert os.listdir("msd-results") == [path]
    assert abs(inputs_of(f"msd-results/{path}") - net(VOLUME[:, None]).clip(0, 255)).max() < 0.501


@pytest.mark.parametrize("span", [1, 100, 2**20])
def test_any_box_of_bare_pixels_is_read_and_written(span, monkeypatch):
    monkeypatch.setattr(arrays, "_SPAN_BYTES", span)
    rng = np.random.default_rng(0)
    for _ in range(100):
        expected = rng.integers(999, size=rng.integers(1, 6, rng.integers(1, 5))).astype(">i2")
        Path("raw").write_bytes(b"abc" + expected.tobytes())
        array = arrays.RawArray(Path("raw"), 3, expected.shape, expected.dtype)
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in expected.shape)
        assert_equal(array[box], expected[box])
        array[box] = expected[box] = -expected[box]
        assert Path("raw").read_bytes() == b"abc" + expected.tobytes()


def test_a_folder_is_read_without_the_odd_file_of_another_kind():
    save("in/1.tif", GREY), hdf5("in/settings.h5", np.ones(3))
    with pytest.warns(UserWarning, match=r"passing over settings\.h5"):
        assert inputs_of("in").shape == (1, 1, 5, 6)


def test_a_new_channel_axis_is_named_also_beside_unnamed_ones(run):
    save("a.tif", VOLUME)
    net = new_model(1, 2)
    run("predict net a.tif")
    assert_close(inputs_of("msd-results/a.tif"), net(VOLUME[:, None]), 1e-5)


def test_jpeg_tiles_are_read():
    save("a.tif", noise(2, 40, 50, 3), photometric="rgb", compression="jpeg", tile=(16, 16))
    assert_equal(inputs_of("a.tif"), np.moveaxis(tifffile.imread("a.tif"), -1, 1).astype(float))


def test_pages_of_several_sizes_keep_their_order(run):
    pages = [Image.fromarray(np.full((5 + i % 2, 6), i, "uint8")) for i in range(4)]
    pages[0].save("mixed.tif", save_all=True, append_images=pages[1:])
    net = new_model()
    run("predict net mixed.tif")
    with tifffile.TiffFile("msd-results/mixed.tif") as file:
        for page, result in zip(pages, file.pages, strict=True):
            assert_close(result.asarray(), net([page])[0], 1e-5)


@pytest.mark.parametrize("name", ["strips.tif", "one header.tif", "appended.tif", "frames.png", "plain.h5"])
def test_a_file_that_is_cut_short_is_refused(name):
    STORES[name](name)
    os.truncate(name, os.path.getsize(name) * 6 // 10)
    with pytest.raises(ValueError, match=f"cannot read {name}"):
        inputs_of(name)


def test_a_stack_past_the_limits_is_refused_at_once():
    hdf5("a.h5", None, shape=(10**9, 99, 99), dtype="u1", chunks=True)
    with pytest.raises(ValueError, match="limits are 1,000,000 slices"):
        inputs_of("a.h5")


NUMBERED = np.indices((6, 9, 9), "uint8")[0].reshape(2, 3, 9, 9)


def two_series(name):
    with tifffile.TiffWriter(name, ome=True) as file:
        for number, volume in enumerate(NUMBERED):
            metadata = {"axes": "ZYX", "Name": f"well {number}", "PhysicalSizeZ": 2.0 + number}
            file.write(volume, photometric="minisblack", metadata=metadata)


@pytest.mark.parametrize(
    "write",
    [
        two_series,
        lambda f: save(f, NUMBERED.swapaxes(0, 1), ome=True, metadata={"axes": "ZTYX"}),
        lambda f: save(f, NUMBERED.swapaxes(0, 1), ome=True, metadata={"axes": "ZRYX"}),
        lambda f: save(f, NUMBERED, ome=True, metadata={"axes": "RZYX"}),
    ],
)
def test_neighbours_come_from_the_same_series_time_and_position(write, run):
    write("a.ome.tif")
    around = [[0, 0, 1], [0, 1, 2], [1, 2, 2], [3, 3, 4], [3, 4, 5], [4, 5, 5]]
    assert inputs_of("a.ome.tif", 3)[..., 0, 0].tolist() == around
    net = new_model(slices=3)
    run("predict net a.ome.tif")
    assert_close(
        inputs_of("msd-results/a.ome.tif"), net(np.tile(np.array(around)[..., None, None], (9, 9))), 1e-5
    )
    with tifffile.TiffFile("a.ome.tif") as old, tifffile.TiffFile("msd-results/a.ome.tif") as new:
        assert [(s.axes, s.shape, s.name) for s in new.series] == [
            (s.axes, s.shape, s.name) for s in old.series
        ]


def test_one_series_can_be_chosen():
    two_series("a.ome.tif")
    assert inputs_of("a.ome.tif", dataset="1")[:, 0, 0, 0].tolist() == [3, 4, 5]
    assert inputs_of("a.ome.tif", dataset="well 0")[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_an_ome_result_keeps_sizes_channels_and_positions(run):
    x, planes = noise(3, 2, 9, 9), {"PositionZ": [0.0, 0.0, 1.5, 1.5, 3.0, 3.0]}
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeXUnit": "nm", "PhysicalSizeZ": 1.5}
    metadata = {"axes": "ZCYX", "Channel": {"Name": ["a<b", "GFP"]}, "Plane": planes, **sizes}
    save("a.ome.tif", x, ome=True, metadata=metadata)
    for channels in 2, 1:
        net = new_model(2, channels)
        run("predict net a.ome.tif --overwrite")
        with tifffile.TiffFile("msd-results/a.ome.tif") as file:
            assert_close(file.asarray(), net(x).squeeze(), 1e-5)
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert sizes.items() <= pixels.items()
        assert [each["PositionZ"] for each in pixels["Plane"][::channels]] == [0, 1.5, 3]
        assert channels == 1 or [each["Name"] for each in pixels["Channel"]] == ["a<b", "GFP"]


@pytest.mark.parametrize("outputs, axes", [(1, "TZYX"), (2, "TZCYX"), (3, "TZCYX")])
def test_an_imagej_result_keeps_its_axes_and_calibration(outputs, axes, run):
    x, calibration = noise(2, 3, 9, 9), {"unit": "um", "spacing": 2.5, "finterval": 4}
    save("a.tif", x, imagej=True, resolution=(4, 5), metadata={"axes": "TZYX", **calibration})
    net = new_model(1, outputs)
    run("predict net a.tif")
    with tifffile.TiffFile("msd-results/a.tif") as file:
        assert file.series[0].axes == axes and file.pages[0].resolution == (4, 5)
        assert calibration.items() <= file.imagej_metadata.items()
        assert_close(file.asarray().reshape(6, outputs, 9, 9), net(x.reshape(6, 1, 9, 9)), 1e-5)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "imagej.tif"])
def test_labels_keep_their_palette_in_every_tiff(name, run):
    save(name, noise(3, 9, 9), imagej=name == "imagej.tif", metadata={"axes": "ZYX"})
    palette = np.array([[0, 0, 0], [9, 8, 7], [255, 0, 1]], "uint8")
    net = new_model(1, 2, classes=np.array([[2], [1]]), dtype="uint8", palette=palette)
    run(f"predict net {name}")
    with tifffile.TiffFile(f"msd-results/{name}") as file:
        assert_equal(file.pages[0].colormap[:, :3].T, palette.astype("uint16") * 257)
        assert (file.asarray() == 2 - net(noise(3, 1, 9, 9)).argmax(1)).all() and file.series[0].axes == "ZYX"


def test_a_png_keeps_its_resolution_or_becomes_a_tiff_if_it_must(run):
    save("a.png", COLOUR, dpi=(254, 508))
    net = new_model(3, 3, dtype="uint8")
    run("predict net a.png")
    with Image.open("msd-results/a.png") as result:
        assert result.info["dpi"] == pytest.approx((254, 508))
    run("predict net a.png --float")
    with tifffile.TiffFile("msd-results/a.tif") as file:
        assert_close(file.asarray(), np.moveaxis(net(COLOUR.transpose(2, 0, 1)), 0, -1), 1e-5)
        assert file.pages[0].resolution == pytest.approx((254, 508))


def test_frames_that_are_alike_all_stay(run):
    Path("a.png").write_bytes(imagecodecs.apng_encode(np.zeros((3, 9, 9), "uint8"), photometric=0))
    new_model(dtype="uint8")
    run("predict net a.png")
    with Image.open("msd-results/a.png") as result:
        assert result.n_frames == 3


def test_grey_that_is_stored_as_colour_suits_a_grey_model(run):
    save_indexed("in/a.png", GREY, np.repeat(np.arange(256), 3)), save("in/b.png", np.dstack([GREY] * 3))
    save("in/c.png", COLOUR)
    net = new_model()
    with pytest.raises(SystemExit, match=r"no result for c\.png:\n.* has 3 channels, instead of 1"):
        run("predict net in")
    assert_close(inputs_of("msd-results"), net([[GREY]] * 2), 1e-5)


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_hdf5_result_keeps_its_path_attributes_and_scales(outputs, run):
    hdf5("a.nxs", VOLUME, "entry/data/volume", {"element_size_um": [3, 1, 1], "valid_max": 9, "axes": "zyx"})
    hdf5("a.nxs", VOLUME[:2], "entry/dark")
    with h5py.File("a.nxs", "a") as file:
        file["entry"].attrs["NX_class"], file["entry/pixel_size"], file["entry/title"] = "NXentry", 0.65, "µ"
        file["entry/data/z"] = np.arange(4) / 2
        file["entry/data/z"].make_scale()
        file["entry/data/volume"].dims[0].attach_scale(file["entry/data/z"])
    net = new_model(1, outputs)
    for option, fault in ("", "holds several data sets"), ("--dataset raw", "has no data set 'raw', only"):
        with pytest.raises(
            SystemExit, match=f"{fault}:\n  entry/dark: .*\n  entry/data/volume: .*\n.*--dataset"
        ):
            run(f"predict net a.nxs {option}")
    run("predict net a.nxs --dataset /entry/data/volume")
    with h5py.File("msd-results/a.nxs") as file:
        result = file["entry/data/volume"]
        assert_close(result[...], net(VOLUME[:, None]).swapaxes(0, 1).squeeze(), 1e-5)
        assert result.attrs["element_size_um"].tolist() == [3, 1, 1] and "valid_max" not in result.attrs
        assert result.dims[outputs - 1][0][...].tolist() == [0, 0.5, 1, 1.5] and "entry/dark" not in file
        assert (file["entry"].attrs["NX_class"], file["entry/pixel_size"][()]) == ("NXentry", 0.65)
        assert outputs == 1 or [each.label for each in result.dims] == list("czyx")


def test_hdf5_links_and_virtual_data_sets_lead_to_other_files(run):
    hdf5("part.h5", VOLUME)
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "data", VOLUME.shape)
    with h5py.File("linked.h5", "w") as linked, h5py.File("virtual.h5", "w") as virtual:
        linked["entry/data"] = h5py.ExternalLink("part.h5", "data")
        linked["alias"] = h5py.SoftLink("/entry/data")
        virtual.create_virtual_dataset("data", layout)
    net = new_model()
    for name in "linked.h5", "virtual.h5":
        run(f"predict net {name}")
        assert_close(inputs_of(f"msd-results/{name}"), net(VOLUME[:, None]), 1e-5)
    os.remove("part.h5")
    with pytest.raises(ValueError, match=r"part\.h5, which is missing"):
        inputs_of("virtual.h5")


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.tif"])
def test_axes_without_names_are_asked_for(name, run):
    x = noise(9, 11, 2, 4)
    {"a.h5": hdf5, "a.tif": save, "a.zarr": lambda f, x: zarr.create_array(f, data=x)}[name](name, x)
    net = new_model(2, 2)
    with pytest.raises(SystemExit, match="--axes"):
        run(f"predict net {name}")
    run(f"predict net {name} --axes yxcz")
    assert_close(inputs_of(f"msd-results/{name}"), net(x.transpose(3, 2, 0, 1)), 1e-5)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("axes, outputs", [("tczyx", 1), ("zyx", 2)])
def test_an_ome_zarr_result_is_an_image_with_the_finest_levels_scale(version, axes, outputs, run):
    def level(path, size):
        scale = [1.0] * (len(axes) - 3) + [2.0, size, size]
        return {"path": path, "coordinateTransformations": [{"type": "scale", "scale": scale}]}

    described = [{"name": name, "type": {"t": "time", "c": "channel"}.get(name, "space")} for name in axes]
    ome = {
        "multiscales": [{"axes": described, "datasets": [level("s0", 0.5), level("s1", 1.0)]}],
        "omero": {},
    }
    group = zarr.create_group(
        "a.ome.zarr", zarr_format=version, attributes={"ome": ome} if version == 3 else ome
    )
    x = VOLUME.reshape((1,) * (len(axes) - 3) + VOLUME.shape)
    group.create_array("s0", data=x), group.create_array("s1", data=x[..., ::2, ::2])
    net = new_model(1, outputs)
    for _ in range(2):
        run("predict net a.ome.zarr --tile 32 --overwrite")
    result = zarr.open_group("msd-results/a.ome.zarr")
    (pyramid,) = (result.attrs["ome"] if version == 3 else result.attrs)["multiscales"]
    (only,) = pyramid["datasets"]
    assert result.metadata.zarr_format == version and list(result) == [only["path"]] == ["s0"]
    assert "".join(each["name"] for each in pyramid["axes"]) == "tczyx"[-result["s0"].ndim :]
    assert only["coordinateTransformations"][0]["scale"] == [1, 1, 2, 0.5, 0.5][-result["s0"].ndim :]
    assert_close(result["s0"][...].squeeze(), net(VOLUME[:, None]).swapaxes(0, 1).squeeze(), 1e-5)


@pytest.mark.parametrize("dataset", ["entry/data/data", "entry/instrument/data", "shortcut/data"])
def test_a_nexus_result_keeps_its_links_and_its_latin_1_text(dataset, run):
    text = h5py.string_dtype("ascii")
    with h5py.File("a.nxs", "w") as file:
        file["entry/instrument/data"], file["entry/sample/x"] = noise(2, 9, 9), np.arange(9.0)
        file["entry/sample/x"].attrs.create("units", b"\xb5m", dtype=text)
        file["entry/data/data"] = h5py.SoftLink("/entry/instrument/data")
        file["entry/data/x"], file["entry/data/y"] = h5py.SoftLink("/entry/sample/x"), file["entry/sample/x"]
        file["entry/data"].attrs.create("notes", [b"\xb0C", b"K"], dtype=text)
        file["shortcut"], file["broken"] = h5py.SoftLink("/entry/data"), h5py.SoftLink("/nowhere")
    net = new_model()
    run(f"predict net a.nxs --dataset {dataset}")
    with h5py.File("msd-results/a.nxs") as file:
        for path in "entry/data/data", "entry/instrument/data", "shortcut/data":
            assert_close(file[path][...], net(noise(2, 1, 9, 9))[:, 0], 1e-5)
        for path in "entry/data/x", "entry/data/y", "entry/sample/x":
            assert file[path][-1] == 8 and file[path].attrs["units"] == "\udcb5m"
        assert list(file["entry/data"].attrs["notes"]) == ["\udcb0C", "K"]


def _calibrated(name, x, axes):
    """Save an ImageJ or OME file, and give a function that says whether its result has the calibration."""
    is_ome = name.endswith(".ome.tif")
    own = {"PhysicalSizeZ": 2.5} if is_ome else {"spacing": 2.5}
    save(name, x, imagej=not is_ome, metadata={"axes": axes, **own})
    return lambda file: (
        'PhysicalSizeZ="2.5"' in file.ome_metadata if is_ome else file.imagej_metadata["spacing"] == 2.5
    )


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_correcting_the_axes_keeps_the_calibration(name, run):
    is_calibrated, net = _calibrated(name, noise(5, 9, 9), "CYX"), new_model()
    with pytest.raises(SystemExit, match=r"takes 1 channel, .* read as CYX \(5, 9, 9\)"):
        run(f"predict net {name}")
    run(f"predict net {name} --axes ZYX")
    with tifffile.TiffFile(f"msd-results/{name}") as file:
        assert is_calibrated(file) and file.series[0].axes == "ZYX"
        assert_close(file.asarray(), net(noise(5, 1, 9, 9))[:, 0], 1e-5)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("labels, no_class", [([1, 2], 255), ([7, 300], 65535), ([-1, 300], 32767)])
def test_int64_labels_are_narrowed_to_keep_the_calibration(name, labels, no_class, run):
    x = noise(3, 9, 9, dtype="f4")
    x[0, 0, 0] = np.nan
    is_calibrated = _calibrated(name, x, "ZYX")
    net = new_model(1, 2, classes=np.array(labels)[:, None], dtype="int64")
    assert f"the result is {no_class}" in run(f"predict net {name}")
    with tifffile.TiffFile(f"msd-results/{name}") as file:
        assert is_calibrated(file) and file.asarray()[0, 0, 0] == no_class
        assert (file.asarray()[1:] == np.take(labels, net(x[1:, None]).argmax(1))).all()


def test_results_never_go_into_the_store_of_their_input(run):
    group, _ = zarr.open_group("a.zarr"), new_model()
    group["0"], group["1"] = noise(9, 9), noise(5, 5)
    with pytest.raises(SystemExit, match="holds the inputs"):
        run("predict net a.zarr/0 --out a.zarr/1")
    with pytest.raises(SystemExit, match="net is a file"):
        run("predict net a.zarr/0 --out net")


@pytest.mark.parametrize("is_virtual", [False, True])
def test_a_result_never_replaces_the_file_that_its_input_links_to(is_virtual, run):
    os.mkdir("raw"), hdf5("raw/a.h5", VOLUME), new_model()
    with h5py.File("a.h5", "w") as file:
        if is_virtual:
            layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
            layout[:] = h5py.VirtualSource("raw/a.h5", "data", VOLUME.shape)
            file.create_virtual_dataset("data", layout)
        else:
            file["data"] = h5py.ExternalLink("raw/a.h5", "data")
    with pytest.raises(SystemExit, match="holds the pixels of an input"):
        run("predict net a.h5 --out raw --overwrite")
    assert (inputs_of("a.h5")[:, 0] == VOLUME).all()


def test_the_colours_of_ome_zarr_labels_are_kept(run):
    colours = [{"label-value": 0, "rgba": [0, 0, 9, 255]}, {"label-value": 3, "rgba": [255, 8, 0, 255]}]
    pyramid = {"multiscales": [{"axes": list("yx"), "datasets": [{"path": "0"}]}]}
    image = zarr.create_group("a.zarr", attributes={"ome": pyramid})
    labels = image.create_group(
        "labels/cells", attributes={"ome": pyramid | {"image-label": {"colors": colours}}}
    )
    image["0"], labels["0"] = noise(20, 20), (noise(20, 20) > 99) * np.uint32(3)
    run("train a.zarr a.zarr/labels/cells --segment --depth 2 --steps 1")
    run("predict msd-output a.zarr")
    assert zarr.open("msd-results/a.zarr").attrs["ome"]["image-label"]["colors"] == colours

"""Train a mixed-scale dense network to denoise or segment images and volumes, and apply it.

    train                                    denoise scikit-image's pictures, and draw them
    train noisy/ clean/
    train noisy.h5 --self-supervised
    train scans.tif labels.tif --segment --unlabelled 0 --ndim 3
    predict msd-output new-scans/

Images are a TIFF, PNG, HDF5 or Zarr file, a folder of those, or a pattern such as 'data/*_mask.png'.
docs/imaging.md has the details.
"""

import argparse
import math
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tapegraph.backend import devices
from tapegraph.distributed import job as jobs

ABOUT = "train a mixed-scale dense network on images or volumes, and apply it"
# For the user's files, and for the pictures, which a CPU can learn in a minute.
DEFAULTS = {
    "depth": (100, 40),
    "dilations": (10, 3),
    "steps": (10_000, 4000),
    "patch": (128, 32),
    "batch": (4, 8),
    "lr": (2e-3, 1e-2),
}
_DEFAULTS_IN_3D = {"depth": 40, "dilations": 4, "patch": 48, "batch": 2}
_DEFAULTS_FOR_NOISY_PICTURES = {"patch": 64, "batch": 4}  # Neighbor2Neighbor halves a patch's side
_MEANINGS = {
    "depth": "layers",
    "dilations": "the largest dilation; layers take 1 up to it in turn",
    "steps": "training steps in all",
    "patch": "side of the squares or cubes that it trains on",
    "batch": "patches a step",
    "lr": "the highest learning rate",
}


def run(options: argparse.Namespace) -> None:
    """Run what the parser found, and show each warning as one line."""
    from tqdm import tqdm

    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"warning: {message}", sys.stderr)
        try:
            options.action(options)
        except MemoryError as error:
            smaller = "--tile" if options.action is run_prediction else "--patch or --batch"
            raise RuntimeError(f"out of memory ({error}); choose a smaller {smaller}") from error


def run_training(options: argparse.Namespace) -> None:
    from tapegraph.imaging.training.command import train

    options = _completed(options, "train")
    if (job := jobs.find(math.inf)) is not None and job.size > 1:
        raise ValueError("`train` runs in one process; start it without mpiexec")
    defaults = {name: pair[options.inputs is None] for name, pair in DEFAULTS.items()}
    if options.ndim == 3:
        defaults |= _DEFAULTS_IN_3D
    elif options.self_supervised and options.inputs is None:
        defaults |= _DEFAULTS_FOR_NOISY_PICTURES
    for name, default in defaults.items():
        setattr(options, name, getattr(options, name) or default)
    if options.device:
        devices.set_default_device(options.device)
    train(options)


def run_prediction(options: argparse.Namespace) -> None:
    from tapegraph.imaging.prediction.command import predict

    options = _completed(options, "predict", "model", "inputs")
    if (job := jobs.find(math.inf)) is not None and options.device != devices.CPU:
        devices.make_current(job.local_rank)
    if options.device:
        devices.set_default_device(options.device)
    predict(options, job)


def add_commands(parser: argparse.ArgumentParser, result_format: str = "same") -> None:
    parser.description, parser.formatter_class = __doc__, argparse.RawDescriptionHelpFormatter
    commands = parser.add_subparsers(required=True, metavar="{train,predict}")
    training = commands.add_parser("train", help="train a model, or resume training it")
    training.set_defaults(action=run_training)
    _add_training(training.add_argument)
    prediction = commands.add_parser("predict", help="apply a model to images, or resume that")
    prediction.set_defaults(action=run_prediction, format=result_format)
    _add_prediction(prediction.add_argument)
    for each in training, prediction:
        add = each.add_argument
        add("--dataset", metavar="NAME", help="the data set to read, in inputs that hold several")
        add("--axes", type=_axes, help="the inputs' axes, such as ZYXC, if they do not name them rightly")
        add(
            "--channels",
            type=_marks,
            default=(),
            metavar="MARKS",
            help="for inputs with a file for each channel: what tells their names apart, such as ch0,ch1",
        )
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if one works)")


def _add_training(add: Callable[..., Any]) -> None:
    add("inputs", nargs="?", type=Path, help="a file of images, or a folder of such files")
    add("targets", nargs="?", type=Path, help="what each input should become, with matching names")
    add("--out", type=Path, default=Path("msd-output"), help="the model's folder (default: %(default)s)")
    add("--segment", action="store_true", help="each value or colour in the targets is a class")
    add("--self-supervised", action="store_true", help="learn to denoise the inputs, with no targets")
    add("--ndim", type=int, choices=(2, 3), default=2, help="2-D or 3-D filters (default: %(default)s)")
    add("--slices", type=_odd, default=1, help="neighbouring slices to take as channels, with the middle one")
    add("--unlabelled", type=_pixel, metavar="VALUE", help="ignore target pixels of this value or '#rrggbb'")
    add("--sparse", action="store_true", help="allow inputs that have no target")
    add("--no-augment", dest="augment", action="store_false", help="do not flip and rotate the images")
    add(
        "--validation",
        nargs=2,
        type=Path,
        metavar=("INPUTS", "TARGETS"),
        help="data to validate on (default: a tenth of the training data)",
    )
    add(
        "--validate-every",
        type=_count,
        default=200,
        metavar="STEPS",
        help="steps between validations and checkpoints (default: %(default)s)",
    )
    add("--restart", action="store_true", help="overwrite the run in --out, instead of resuming it")
    for name, (usual, for_pictures) in DEFAULTS.items():
        in_3d = f", {_DEFAULTS_IN_3D[name]} in 3-D" if name in _DEFAULTS_IN_3D else ""
        about = f"{_MEANINGS[name]} (default: {usual}{in_3d}, or {for_pictures} without files)"
        add(f"--{name}", type=_rate if name == "lr" else _count, help=about)
    add("--width", type=_count, default=1, help="channels a layer (default: %(default)s)")
    add("--seed", type=_whole, default=0, help="the random seed (default: %(default)s)")
    add("--target-dataset", metavar="NAME", help="as --dataset, for the targets")
    add("--target-axes", type=_axes, metavar="AXES", help="as --axes, for the targets")
    add("--target-channels", type=_marks, default=(), metavar="MARKS", help="as --channels, for the targets")


def _add_prediction(add: Callable[..., Any]) -> None:
    add("model", type=Path, help="the folder or file from train, or a file of the msdnet package")
    add("inputs", type=Path, help="a file of images, or a folder of such files")
    add(
        "--out",
        type=Path,
        default=Path("msd-results"),
        help="the results' folder (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace results that are there")
    add("--skip-existing", action="store_true", help="keep results that are there, and do the other inputs")
    add("--format", choices=("same", "tiff"), help="the input's, or plain TIFF pages (default: %(default)s)")
    add(
        "--float",
        action="store_true",
        help="write a regression as float32, even if its targets were integers",
    )
    add("--tile", type=_count, metavar="SIDE", help="a tile's side in pixels (default: by the free memory)")
    add("--margin", type=_whole, metavar="PIXELS", help="around each tile (default: the receptive field)")
    add("--segment", action="store_true", help="for an msdnet file: write the number of the likeliest class")
    add("--slices", type=_odd, help="for an msdnet file: the neighbouring slices that it takes")


def _completed(options: argparse.Namespace, *arguments: str) -> argparse.Namespace:
    """Return the options with defaults for any that a caller's own namespace lacks, and check --out."""
    add_commands(parser := argparse.ArgumentParser(), "tiff")
    options = argparse.Namespace(**vars(parser.parse_args(arguments)) | vars(options))
    if options.out.is_file():
        raise ValueError(f"--out names a folder, but {options.out} is a file")
    return options


def _number(kind: type, what: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text)
            if is_valid(value):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")

    return parse


_whole = _number(int, "a whole number", lambda n: n >= 0)
_count = _number(int, "a whole number of at least 1", lambda n: n >= 1)
_odd = _number(int, "an odd number, such as 5", lambda n: n >= 1 and n % 2 == 1)
_rate = _number(float, "a number above 0", lambda x: 0 < x < math.inf)


def _pixel(text: str) -> tuple[float, ...]:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return tuple(bytes.fromhex(text[1:]))
    return (_number(float, "a number or a colour such as '#ff00ff'", lambda _: True)(text),)


def _marks(text: str) -> tuple[str, ...]:
    marks = tuple(each.strip() for each in text.split(","))
    if not all(marks) or len(set(marks)) < len(marks):
        raise argparse.ArgumentTypeError(
            f"expected a part of a name for each channel, as in c1,c2, got {text!r}"
        )
    return marks


def _axes(text: str) -> str:
    axes = re.sub(r"[\s,:]", "", text).upper()
    if not (axes.isascii() and axes.isalpha() and len(set(axes)) == len(axes) and {"Y", "X"} <= set(axes)):
        raise argparse.ArgumentTypeError(
            f"expected a letter for each axis, with Y and X, such as TZYX, got {text!r}"
        )
    return axes

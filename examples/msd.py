"""Train a mixed-scale dense network to denoise or segment images, and apply it.

    pip install ".[examples]"
    python examples/msd.py train                       # denoises scikit-image's pictures, and draws them
    python examples/msd.py train noisy/ clean/
    python examples/msd.py train scans/ labels/ --segment --unlabelled 0
    python examples/msd.py predict msd-output/model.safetensors new-scans/

Images are a folder of TIFF or PNG files, or a multi-page TIFF. docs/msd-example.md has the details.
"""

import argparse
import functools
import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

import msd_files as files
import msd_images as images
import msd_model
import tapegraph as tg
from msd_samples import prepare
from msd_training import MODEL, train

# For folders, and for the pictures, which a CPU can learn in a minute.
DEFAULTS = {
    "depth": (100, 40),
    "dilations": (10, 3),
    "steps": (10_000, 4000),
    "patch": (128, 32),
    "batch": (4, 8),
    "lr": (2e-3, 1e-2),
}


def run_training(options: argparse.Namespace) -> None:
    has_folders = options.inputs is not None
    for name, defaults in DEFAULTS.items():
        setattr(options, name, getattr(options, name) or defaults[not has_folders])
    if has_folders:
        if options.targets is None:
            raise ValueError(f"give the targets for {options.inputs} too")
        sources = [(options.inputs, options.targets), *[options.validation] * bool(options.validation)]
        sets = [images.read_pairs(*pair, options.segment, options.sparse) for pair in sources]
        _describe(*sets[0], options.slices)
    elif options.segment or options.slices > 1 or options.validation or options.unlabelled:
        raise ValueError("--segment, --slices, --validation and --unlabelled need inputs and targets")
    else:
        import msd_pictures

        sets = [msd_pictures.training_pairs()]
    data = prepare(sets, options.slices, options.segment, options.unlabelled)
    task = "regression" if data.classes is None else f"classes {sorted(data.classes.squeeze().tolist())}"
    print(f"{task}, on {tg.get_default_device()}", flush=True)
    train(data, options)
    if not has_folders:
        msd_pictures.compare(msd_model.load(options.out / MODEL, None, False), options.out / "denoised.png")


def _describe(slices: list[images.Slice], paired: dict[int, images.Slice], count: int) -> None:
    """Show how the files were understood, so that a wrong guess is seen before the training."""
    index, target = next(iter(paired.items()))
    print(f"{images.counted(len(paired), 'pair')} of images, the first being")
    print(*(f"  {each}: {each.layout}" for each in (slices[index], target)), sep="\n")
    _check_alpha(slices)
    if count > 1:
        _check_order([each.path for each in slices if each.page is None])


def _check_alpha(slices: list[images.Slice]) -> None:
    if odd := next((each for each in slices if each.alpha is not None and np.ptp(each.alpha)), None):
        warnings.warn(f"{odd} marks a channel that varies as alpha, so it is dropped", stacklevel=1)


def _check_order(paths: list[Path]) -> None:
    for remark in files.irregularities(paths):
        warnings.warn(f"among the neighbouring slices, {remark}", stacklevel=1)


def run_prediction(options: argparse.Namespace) -> None:
    source = options.model / MODEL if options.model.is_dir() else options.model
    if not source.exists():
        raise ValueError(f"there is no model {source}; `train` writes one at its first validation")
    model = msd_model.load(source, options.slices, options.segment)
    paths = files.find(options.inputs)
    outputs = _outputs(paths, options.out, options.overwrite)
    options.out.mkdir(parents=True, exist_ok=True)
    read = functools.lru_cache(model.slices)(images.read)  # only these files are in memory
    strangers, failures, singles, reach = [], {}, [], model.slices // 2
    with tqdm(total=len(paths), unit="file", bar_format="{l_bar}{bar}| {elapsed}<{remaining}") as progress:
        for number, path in enumerate(paths):
            try:
                own, results = read(path), []
                _check_alpha(own)
                singles += [path] * (len(own) == 1)
                before, after = paths[max(number - reach, 0) : number], paths[number + 1 :][:reach]
                start = sum(len(read(each)) for each in before)
                slices = [each for file in (*before, path, *after) for each in read(file)]
                for index in range(start, start + len(own)):
                    x = model.input_for(slices, index)
                    strangers += [str(slices[index])] * model.is_unfamiliar(x)
                    results.append(model.apply(x))
                    progress.update(min(1 / len(own), progress.total - progress.n))
                images.write(outputs[number], results)
            except ValueError as error:  # one bad file should not stop a night's work
                failures[path] = error
    print(f"wrote {images.counted(len(paths) - len(failures), 'file')} to {options.out}")
    if reach:
        _check_order(singles)
    if strangers:
        warnings.warn(
            f"the values in {images.counted(len(strangers), 'image')}, such as {strangers[0]}, are far from "
            "those that the model learned on. Do they have the same bit depth?",
            stacklevel=1,
        )
    if failures:
        raise ValueError(f"no result for {files.some(list(failures))}: {next(iter(failures.values()))}")


def _outputs(paths: list[Path], folder: Path, overwrite: bool) -> list[Path]:
    outputs = [folder / f"{path.stem}.tif" for path in paths]
    if folder.resolve() in {
        each.resolve() for path in paths for each in (path.parent, path.resolve().parent)
    }:
        raise ValueError(f"{folder} holds the inputs; choose another --out")
    counts = Counter(path.stem.casefold() for path in paths)
    if twins := [path for path in paths if counts[path.stem.casefold()] > 1]:
        raise ValueError(f"the results of {files.some(twins)} would have the same name")
    if not overwrite and (taken := next(filter(Path.exists, outputs), None)):
        raise ValueError(f"{taken} exists; choose another --out, or pass --overwrite")
    return outputs


def _number(kind: type, what: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what}, got {text!r}")

    return parse


def _pixel(text: str) -> tuple[float, ...]:
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return tuple(bytes.fromhex(text[1:]))
    return (_number(float, "a number or a colour such as '#ff00ff'", lambda _: True)(text),)


def _parser() -> argparse.ArgumentParser:
    count = _number(int, "a whole number of at least 1", lambda n: n >= 1)
    odd = _number(int, "an odd number, such as 5", lambda n: n >= 1 and n % 2 == 1)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="{train,predict}")

    training = commands.add_parser("train", help="train a model, or resume training it")
    training.set_defaults(command=run_training)
    add = training.add_argument
    add("inputs", nargs="?", type=Path, help="a folder of images, or a multi-page TIFF")
    add("targets", nargs="?", type=Path, help="likewise, with the same names or numbers")
    add(
        "--out",
        type=Path,
        default=Path("msd-output"),
        help="for the model and checkpoint (default: %(default)s)",
    )
    add("--segment", action="store_true", help="each value or colour in the targets is a class")
    add(
        "--slices",
        type=odd,
        default=1,
        help="neighbouring slices to take as channels, the middle one included",
    )
    add(
        "--unlabelled",
        type=_pixel,
        metavar="VALUE",
        help="leave target pixels of this value or '#rrggbb' out of the loss",
    )
    add("--sparse", action="store_true", help="allow inputs that have no target")
    add("--no-augment", dest="augment", action="store_false", help="do not flip and rotate the images")
    add(
        "--validation",
        nargs=2,
        type=Path,
        metavar=("INPUTS", "TARGETS"),
        help="(default: a tenth of the data)",
    )
    add("--validate-every", type=count, default=200, metavar="STEPS", help="and save (default: %(default)s)")
    add("--restart", action="store_true", help="overwrite the run in --out, instead of resuming it")
    meanings = {
        "depth": "layers",
        "dilations": "the largest; layers take 1 up to it in turn",
        "steps": "in all",
        "patch": "side of the squares that it trains on",
        "batch": "squares a step",
        "lr": "the highest learning rate",
    }
    for name, (usual, pictures) in DEFAULTS.items():
        kind = _number(float, "a number above 0", lambda x: 0 < x < math.inf) if name == "lr" else count
        add(
            f"--{name}", type=kind, help=f"{meanings[name]} (default: {usual}, or {pictures} without folders)"
        )
    add("--width", type=count, default=1, help="channels a layer (default: %(default)s)")
    add(
        "--seed",
        type=_number(int, "a whole number", lambda n: n >= 0),
        default=0,
        help="(default: %(default)s)",
    )

    prediction = commands.add_parser("predict", help="apply a model to images")
    prediction.set_defaults(command=run_prediction)
    add = prediction.add_argument
    add("model", type=Path, help="from train, or a model or checkpoint file of the msdnet package")
    add("inputs", type=Path, help="a folder of images, or one file")
    add(
        "--out",
        type=Path,
        default=Path("msd-results"),
        help="gets a TIFF for each file (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace results that are there")
    add("--segment", action="store_true", help="for an msdnet file: write the number of the likeliest class")
    add("--slices", type=odd, help="for an msdnet file: the neighbouring slices that it takes")
    for each in training, prediction:
        each.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if one works)")
    return parser


def main() -> None:
    options = _parser().parse_args(sys.argv[1:] or ["train"])
    try:
        if options.device:
            tg.set_default_device(options.device)
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_: tqdm.write(f"warning: {message}", sys.stderr)
            options.command(options)
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory ({error}); use smaller images or fewer layers")
    except KeyboardInterrupt:
        sys.exit("stopped")


if __name__ == "__main__":
    main()

"""`msd train`, from its options to the loop."""

import warnings
from argparse import Namespace

from tapegraph import files
from tapegraph.backend import devices
from tapegraph.imaging import model, volumes
from tapegraph.imaging.extras import need
from tapegraph.imaging.formats.detection import Choice
from tapegraph.imaging.names import counted
from tapegraph.imaging.training import loop
from tapegraph.imaging.training.samples import Pairs, open_pairs, survey


def train(options: Namespace) -> None:
    """Train on the user's files, or without any on scikit-image's pictures."""
    if options.self_supervised and (options.segment or options.targets or options.validation):
        raise ValueError(
            "--self-supervised takes noisy images alone, with no targets, --segment or --validation"
        )
    if options.inputs is not None:
        _train(_open(options), options)
        return
    if options.segment or options.slices > 1 or options.validation or options.unlabelled or options.ndim == 3:
        raise ValueError("--segment, --slices, --ndim, --validation and --unlabelled need inputs and targets")
    pictures = need("tapegraph.imaging.training.pictures")
    _train([pictures.noisy_alone() if options.self_supervised else pictures.training_pairs()], options)
    pictures.compare(model.load(options.out), options.out / "denoised.png")


def _open(options: Namespace) -> list[Pairs]:
    if options.targets is None and not options.self_supervised:
        raise ValueError(f"give the targets for {options.inputs} too, or to denoise it, --self-supervised")
    if options.ndim == 3 and options.slices > 1:
        raise ValueError(
            "--slices is for a 2-D network; with --ndim 3 it sees the neighbouring slices anyway"
        )
    choices = (
        Choice(options.dataset, options.axes, options.channels),
        Choice(options.target_dataset, options.target_axes, options.target_channels, "--target-"),
    )
    sources = [(options.inputs, options.targets), *([options.validation] if options.validation else [])]
    sets = [open_pairs(inputs, targets, choices, options.sparse) for inputs, targets in sources]
    _describe(sets[0], options)
    return sets


def _describe(pairs: Pairs, options: Namespace) -> None:
    """Show how the files were understood, so that a wrong guess is seen before the training."""
    index, target = next(iter(pairs.targets.items()))
    if options.self_supervised:
        print(f"{counted(len(pairs.inputs), 'noisy image')}, the first being")
    else:
        print(f"{counted(len(pairs.targets), 'pair')} of images, the first being")
    for each in dict.fromkeys([pairs.inputs[index], target]):
        print(f"  {each}: {each.summary}, of the axes {each.stack.layout}")
    if not options.self_supervised and str(pairs.inputs[index]) == str(target):
        warnings.warn(
            "each input is its own target. If both lie in one folder, give the targets as a pattern, such as "
            "'data/*_mask.tif'. To denoise without targets, give --self-supervised",
            stacklevel=1,
        )
    for remark in volumes.remarks(pairs.inputs, options.slices > 1 or options.ndim == 3):
        warnings.warn(remark, stacklevel=1)
    if options.ndim == 3 and all(len(each.volume) == 1 for each in volumes.places_of(pairs.inputs)):
        raise ValueError(f"--ndim 3 needs volumes, but each image in {options.inputs} stands alone")


def _train(sets: list[Pairs], options: Namespace) -> None:
    data = survey(sets, options.segment, options.unlabelled)
    task = "self-supervised denoising" if options.self_supervised else "regression"
    if data.classes is not None:
        task = f"classes {sorted(data.classes.squeeze().tolist())}"
    print(f"{task}, on {devices.get_default_device()}", flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    with files.holding(options.out, f"another run is training in {options.out}; choose another --out"):
        loop.train(data, options)

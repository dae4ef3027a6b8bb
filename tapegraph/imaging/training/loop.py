"""The loop that trains, validates, keeps the best model, and resumes."""

import contextlib
import functools
import math
import signal
import threading
import zlib
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tapegraph import saving
from tapegraph.backend.devices import Array
from tapegraph.data.collating import Allocate, draft_of_batch
from tapegraph.engine.graph import Graph
from tapegraph.files import require_writable
from tapegraph.imaging import memory, pipeline
from tapegraph.imaging.formats import arrays
from tapegraph.imaging.model import CHECKPOINT, MODEL, Model, load_tree
from tapegraph.imaging.training import losses
from tapegraph.imaging.training.patches import Patches, Sampler
from tapegraph.imaging.training.samples import Data, Part, released_checksum
from tapegraph.kernels.training.random import manual_seed
from tapegraph.nn.msd import MSDNet
from tapegraph.optim import Adam

_CURE = "Choose another --out, or overwrite it with --restart"
_WARM_UP = 0.05  # the share of the steps over which the rate rises
_FIXED = "segment", "self_supervised", "ndim", "slices", "depth", "width", "dilations", "seed"  # on resuming
_TRAINING, _VALIDATION, _SCALING = range(3)  # each has random draws of its own
_MIN_VALIDATION_BATCHES, _MAX_VALIDATION_BATCHES = 2, 32
_SCALING_PATCHES, _SCALING_PIXELS = 64, 2**12  # from which the network's scales are set, and of each


class _Trainer:
    """A new network, and the batches for it."""

    def __init__(self, data: Data, options: Namespace) -> None:
        self._data, self._seed = data, options.seed
        sizes = options.slices, options.ndim, options.patch, options.batch
        self._sampler = Sampler(data.channels, *sizes, options.augment)
        self.task = losses.Segmentation() if options.segment else losses.Regression()
        if options.self_supervised:
            self.task = losses.Neighbor2Neighbor()
        targets = data.targets
        channels = data.channels * options.slices, len(targets.classes) or targets.channels
        manual_seed(options.seed)
        net = MSDNet(*channels, options.depth, options.width, range(1, options.dilations + 1), options.ndim)
        extras = targets.palette(), targets.unlabelled_value()
        self.model = Model(net, options.slices, data.classes, targets.dtype.name, *extras)

    def fit_scales(self) -> None:
        """Set the network's scales from some patches, and start a regression from the best linear fit.

        From there the layers need learn only what that misses, which is much quicker.
        """
        net, sampler = self.model.net, self._sampler._replace(batch=1)
        rng = self._rng(_SCALING, 0)
        drawn = [
            self.task.examples(sampler.draw(self._data.training, rng), rng) for _ in range(_SCALING_PATCHES)
        ]
        everywhere = np.hstack([_pixels(each.x, np.isfinite(each.x).all(1, keepdims=True)) for each in drawn])
        x = np.hstack([_pixels(each.x, each.counts) for each in drawn])
        y = np.hstack([_pixels(each.target, each.counts) for each in drawn])
        if not x.size:
            raise ValueError("too few neighbouring pixels have values to learn from")
        is_regression, as_image = self.model.classes is None, (slice(None), *[None] * (net.ndim - 1))
        net.normalize(everywhere[as_image], y[as_image] if is_regression else None)
        if is_regression:
            x = x.T * net.in_scale.numpy() + net.in_shift.numpy()
            y = (y.T - net.out_shift.numpy()) / net.out_scale.numpy()
            net.weight[:, : net.in_channels].assign(np.linalg.lstsq(x, y, rcond=1e-2)[0].T)

    def batches(self, kind: int, numbers: Iterable[int]) -> contextlib.closing[Any]:
        """Return the loss's arguments for each number. A resumed run draws what a whole one would."""
        part = self._data.training if kind == _TRAINING else self._data.validation
        means = self.model.means().reshape(-1, *[1] * self.model.net.ndim)
        reads = (functools.partial(self._read, part, self._rng(kind, n), means) for n in numbers)
        return contextlib.closing(pipeline.read_ahead(reads, self.model.net.weight.device))

    def validate(self) -> float:
        """Return the loss on patches of the validation data, which are the same ones each time."""
        sampler, net = self._sampler, self.model.net
        pixels = sum(math.prod(each.target.shape) for each in self._data.validation.samples)
        count = math.ceil(2 * pixels / (sampler.batch * sampler.side**2))
        numbers = range(min(max(count, _MIN_VALIDATION_BATCHES), _MAX_VALIDATION_BATCHES))
        with self.batches(_VALIDATION, numbers) as batches:
            return float(np.mean([self.task.loss(net, 0.0, *batch).item() for batch in batches]))

    def _rng(self, kind: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, kind, number])

    def _read(self, part: Part, rng: np.random.Generator, means: Array, allocate: Allocate) -> Any:
        patches: Patches = self._sampler.draw(part, rng)
        arrays.fill_missing(patches.x, means)
        return draft_of_batch(self.task.arrays(patches, rng), allocate)


def _pixels(images: Array, is_wanted: Array) -> Array:
    """Return (channels, pixels) for some of the wanted pixels of one patch."""
    positions = np.flatnonzero(is_wanted)
    return images.reshape(images.shape[1], -1)[:, positions[:: len(positions) // _SCALING_PIXELS + 1]]


def train(data: Data, options: Namespace) -> None:
    arrays.cache.limit = memory.free_on_host() // 4
    trainer = _Trainer(data, options)
    model, net = trainer.model, trainer.model.net
    opt = Adam(net.parameters())
    checksum = zlib.crc32(repr(list(data.targets.classes)).encode(), data.checksum)
    run = {name: getattr(options, name) for name in _FIXED} | {"data": checksum}

    def save_checkpoint(step: int, best: float) -> None:
        state = {"run": run, "optimizer": opt.state_dict(), "step": step, "best": best}
        saving.save(options.out / CHECKPOINT, model.state() | state)

    if _is_new(options):
        trainer.fit_scales()
        save_checkpoint(0, math.inf)  # a folder that cannot be written shows now
        (options.out / MODEL).unlink(missing_ok=True)
    saved = _checkpoint(run, data, options)
    net.load_state_dict(saved["weights"])
    opt.load_state_dict(saved["optimizer"])
    step, best = saved["step"], saved["best"] if (options.out / MODEL).exists() else math.inf
    if step >= options.steps:
        print(f"{options.out} holds a finished run of {step} steps; raise --steps, or pass --restart")
        return
    _require_writable(options.out)
    if step:
        print(f"resuming from step {step}")

    with (
        _stop_requests() as stops,
        tqdm(initial=step, total=options.steps, unit="step") as progress,
        trainer.batches(_TRAINING, range(step, options.steps)) as batches,
    ):
        for batch in batches:
            share = (step + 1) / (options.steps + 1)
            opt.lr = options.lr * min(share / _WARM_UP, (1 + math.cos(math.pi * share)) / 2)
            with Graph() as g:
                loss = trainer.task.loss(net, share, *batch)
            opt.zero_grad()
            g.backward(loss)
            opt.step()
            step += 1
            progress.update()

            if is_due := step % options.validate_every == 0 or step == options.steps:
                if not math.isfinite(score := trainer.validate()):
                    raise ValueError(f"the loss is {score} at step {step}; try a lower --lr")
                if score < best or options.self_supervised:  # whose loss does not rank models well
                    best = score
                    saving.save(options.out / MODEL, model.state())
                progress.set_postfix(validation=f"{score:.4g}", best=f"{best:.4g}")
            is_stopping = bool(stops)
            if is_due or is_stopping:
                save_checkpoint(step, best)
            if is_stopping:
                break
    if step < options.steps:
        without = " without --restart" if options.restart else ""
        raise SystemExit(f"stopped at step {step}; the same command resumes{without}")
    kept = "last" if options.self_supervised else "best"
    print(f"{kept} validation loss {best:.4g}; the model is {options.out / MODEL}")


def _is_new(options: Namespace) -> bool:
    """Return whether the run starts afresh, after checking that it may."""
    if not options.restart and (options.out / CHECKPOINT).exists():
        return False
    if not options.restart and (options.out / MODEL).exists():
        raise ValueError(f"{options.out} holds a model, but no checkpoint to resume from. {_CURE}")
    _require_writable(options.out)
    return True


def _checkpoint(run: dict[str, Any], data: Data, options: Namespace) -> dict[str, Any]:
    """Return the saved state, if it is of this run."""
    try:
        saved = load_tree(options.out / CHECKPOINT)
    except ValueError as error:
        raise ValueError(f"{error}. {_CURE}") from error
    earlier = saved["run"]
    if "ndim" not in earlier:  # as version 0.1 saved it
        earlier = earlier | {"ndim": 2, "self_supervised": False}
        run = run | {"data": released_checksum(data, earlier["slices"])}
    if changed := [name.replace("_", "-") for name in run if earlier[name] != run[name]]:
        raise ValueError(f"{options.out} holds a run that differs in {' and '.join(changed)}. {_CURE}")
    return saved


def _require_writable(out: Path) -> None:
    """A write-protected file should stop a run before it trains, or deletes anything."""
    for name in MODEL, CHECKPOINT:
        require_writable(out / name)


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C and a scheduler's request to end, so that a step is never left half done."""
    stops: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {
        each: signal.signal(each, lambda number, _: stops.append(number))
        for each in ((signal.SIGINT, signal.SIGTERM) if is_main else ())
    }
    try:
        yield stops
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)

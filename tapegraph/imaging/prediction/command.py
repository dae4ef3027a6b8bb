"""`msd predict`: a model on files, by one process or by the ranks of a job."""

import contextlib
import itertools
import os
import re
import shutil
import sys
import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

from tqdm import tqdm

from tapegraph import files
from tapegraph.distributed.job import Job
from tapegraph.imaging import names, pipeline, volumes
from tapegraph.imaging.formats.detection import Choice, is_zarr, open_stacks
from tapegraph.imaging.formats.stack import Stack, UnclearError
from tapegraph.imaging.names import counted
from tapegraph.imaging.prediction.outputs import Output, Plan, SeriesOutput
from tapegraph.imaging.prediction.run import Run

_FILES_A_RANK = 4  # with as many, ranks take whole files. With fewer, they share each file's tiles.
_MAX_CAUSES = 5  # of failures, in the last message


def predict(options: Namespace, job: Job | None) -> None:
    run = Run(options, job)
    name = re.sub(r"[*?]", "_", options.inputs.resolve().name[:200])  # Windows refuses those in a name
    work = options.out / f".{name}.unfinished"
    outputs = _outputs(run, _open_inputs(run), work)
    _require_distinct(outputs, options.out)
    with contextlib.ExitStack() as cleanup:

        def begin() -> list[Plan | None]:
            work.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(
                files.holding(work, f"another run is writing these results to {options.out}")
            )
            cleanup.callback(_remove_if_empty, work)
            return [each.plan() for each in outputs]

        pending = []
        for output, plan in zip(outputs, run.on_first_rank(begin), strict=True):
            if plan is not None:
                output.adopt(plan)
                pending.append(output)
        if run.rank == 0:
            _announce(run, pending, _good_files(run, outputs) - _good_files(run, pending))
        _write(run, pending)
        run.collect()
        if run.rank == 0:
            if not run.failures:  # or else it tells the next run which results are done
                shutil.rmtree(work)
            _report(run, pending)


def _open_inputs(run: Run) -> list[volumes.Slice]:
    """Return the slices of every file that opens."""
    options = run.options
    stacks: list[Stack] = []
    choice = Choice(options.dataset, options.axes, options.channels)
    for path in (paths := volumes.find(options.inputs, choice)):
        try:
            stacks += open_stacks(path, choice)
        except ValueError as error:
            if len(paths) == 1 or (isinstance(error, UnclearError) and path == paths[0]):
                raise
            run.failures[path] = error
    slices = volumes.slices_of(stacks)
    if run.reach and run.failures and volumes.lone_files(slices):
        raise ValueError(f"{next(iter(run.failures.values()))}. Its neighbours need it; fix or remove it")
    with contextlib.suppress(ValueError):  # a bad file is reported in its turn
        for remark in volumes.remarks(slices, run.reach > 0) if run.rank == 0 else ():
            warnings.warn(remark, stacklevel=1)
    run.size_cache(stacks)
    return slices


def _outputs(run: Run, slices: list[volumes.Slice], work: Path) -> list[Output]:
    """Return an output for each file, or for a 3-D network one for each volume that has a file a slice."""
    in_series = volumes.lone_files(slices) if run.model.net.ndim == 3 else {}
    groups = defaultdict(list)
    for place in volumes.places_of(slices):
        path = place.slice.stack.path
        groups[place.volume[0].stack.path if path in in_series else path].append(place)
    return [(SeriesOutput if path in in_series else Output)(run, groups[path], work) for path in groups]


def _require_distinct(outputs: list[Output], folder: Path) -> None:
    finals, out = {path: final for each in outputs for path, final in each.finals.items()}, folder.resolve()
    for path in finals:
        stores = filter(is_zarr, [path.resolve(), *path.resolve().parents])  # an array may be part of one
        if out in (path.parent.resolve(), path.resolve().parent) or any(map(out.is_relative_to, stores)):
            raise ValueError(f"{folder} holds the inputs; choose another --out")
    linked = {path.resolve() for each in outputs for path in each.linked}
    if taken := [final for final in finals.values() if out / final.name in linked]:
        raise ValueError(f"{taken[0]} holds the pixels of an input; choose another --out")
    counts = Counter(each.name.casefold() for each in finals.values())
    if twins := [path for path, final in finals.items() if counts[final.name.casefold()] > 1]:
        raise ValueError(f"the results of {names.some(twins)} would have the same name")


def _good_files(run: Run, outputs: list[Output]) -> int:
    return sum(len(each.finals) for each in outputs if each.source not in run.failures)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _announce(run: Run, pending: list[Output], finished: int) -> None:
    if shortfall := next(filter(None, (t.shortfall() for each in pending for t in each.tilings)), None):
        cause = ". The full margin needs more memory than is free" if run.options.margin is None else ""
        warnings.warn(shortfall + cause, stacklevel=1)
    if (tiles := sum(len(each.done) for each in pending)) or finished:
        print(f"resuming, with {counted(finished, 'file')} and {counted(tiles, 'tile')} done", flush=True)


def _write(run: Run, pending: list[Output]) -> None:
    """Compute this rank's share: whole files if there are many, or else a part of all the tiles.

    A rank's tiles are consecutive, so that they share the chunks that are decoded. A file that one rank
    writes gets its name with its last tile. Shared files get theirs from rank 0, after all have finished.
    """

    def share_of(count: int) -> slice:
        return slice(count * run.rank // run.size, count * (run.rank + 1) // run.size)

    is_shared = run.size > 1 and len(pending) < _FILES_A_RANK * run.size
    own = pending if is_shared else pending[share_of(len(pending))]
    left = sum(each.left for each in own)
    tiles = share_of(left) if is_shared else slice(0, left)
    to_finish = [each for each in own if not each.left]  # an earlier run was killed before it renamed them
    if is_shared:
        run.on_first_rank(lambda: list(map(Output.create, pending)))
        for each in pending:
            each.is_shared = True
    done = sum(len(each.done) for each in pending) // run.size
    label, total = f"rank 0 of {run.size}" if run.size > 1 else None, done + tiles.stop - tiles.start
    with tqdm(desc=label, initial=done, total=total, unit="tile", disable=run.rank > 0 or not total) as bar:
        jobs = itertools.chain.from_iterable(each.jobs(bar.update) for each in own)
        try:
            pipeline.run(itertools.islice(jobs, tiles.start, tiles.stop), run.device)
        except KeyboardInterrupt:
            bar.write("the same command resumes", sys.stderr)
            raise
        finally:
            for each in own:
                each.note_progress()
    run.unfamiliar += [each.source for each in own if each.is_unfamiliar()]
    if is_shared:
        run.collect()
        to_finish = [each for each in pending if each.source not in run.failures] if run.rank == 0 else []
    for each in to_finish:
        each.finish()


def _report(run: Run, pending: list[Output]) -> None:
    print(f"wrote {counted(_good_files(run, pending), 'file')} to {run.options.out}{os.sep}")
    if run.dtypes_with_missing and run.model.classes is not None:
        values = {str(run.model.no_class(each).squeeze().tolist()) for each in run.dtypes_with_missing}
        print(f"where the input has no value, the result is {' or '.join(sorted(values))}")
    if run.unfamiliar:
        warnings.warn(
            f"the values in {counted(len(run.unfamiliar), 'file')}, such as {run.unfamiliar[0]}, are far "
            "from those that the model learned on. Do they have the same bit depth?",
            stacklevel=1,
        )
    if run.failures:
        causes = list(dict.fromkeys(map(str, run.failures.values())))
        if len(causes) > _MAX_CAUSES:
            causes[_MAX_CAUSES:] = [f"and {len(causes) - _MAX_CAUSES} more"]
        lines = "".join(f"\n  {each}" for each in causes)
        raise ValueError(
            f"no result for {names.some(list(run.failures))}:{lines}\n"
            "Once that is fixed, the same command does only what is missing"
        )

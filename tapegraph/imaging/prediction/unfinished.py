"""Results that are being written. They stay in a hidden folder until they are whole, and outlast a kill.

    results/.scan.h5.unfinished/       held by the run that is predicting for scan.h5
        scan.h5/                       one for each result
            plan.json                  what it is made from, its tilings, and where its pixels go
            pixels                     the file itself, which is renamed at the end
            done.0, done.1, ...        for each rank, the numbers of the tiles that have reached the disk

A result whose plan is there without its pixels has been finished. The hidden folder is removed once every
input has a result. Until then, it tells the next run what is left to do.
"""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.files import require_writable, sync
from tapegraph.imaging.formats.arrays import Box
from tapegraph.imaging.formats.stack import Format, Result

_SECONDS_BETWEEN_NOTES = 1.0


class Unfinished:
    """One result file. Threads and ranks may write its tiles at once."""

    def __init__(self, folder: Path, final: Path, file_format: Format, rank: int) -> None:
        self.final, self._format, self._folder = final, file_format, folder
        self._pixels, self._plan = self._folder / "pixels", self._folder / "plan.json"
        self._log = self._folder / f"done.{rank}"
        self._results: list[Result] = []
        self._targets: list[Any] = []
        self._written: list[int] = []  # but not yet in the log
        self._failure: OSError | None = None
        self._lock, self._noting, self._noted_at = threading.Lock(), threading.Lock(), time.monotonic()

    def earlier_plan(self, identity: Any) -> Any:
        """Return the plan of an earlier run with the same identity, or None."""
        with contextlib.suppress(OSError, ValueError):
            saved = json.loads(self._plan.read_text())
            if saved["identity"] == json.loads(json.dumps(identity)):
                return saved["plan"] if self.has_pixels or self._is_untouched() else None
        return None

    def _is_untouched(self) -> bool:
        """Return whether nothing has replaced the result since it left its folder."""
        return self.final.stat().st_mtime_ns <= self._folder.stat().st_mtime_ns

    @property
    def has_pixels(self) -> bool:
        return self._pixels.exists()

    def create(self, identity: Any, plan: Any, results: list[Result]) -> None:
        """Begin afresh."""
        self._discard()
        self._folder.mkdir()
        try:
            offsets = self._format.create(self._pixels, results)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:  # from metadata that is damaged
            cure = "--format tiff leaves that out"
            raise ValueError(f"cannot copy the metadata of {results[0].source}: {error}. {cure}") from error
        self._plan.write_text(json.dumps({"identity": identity, "plan": plan, "offsets": offsets}))

    def open(self, results: list[Result]) -> None:
        """Get ready to write into what this run or an earlier one has created."""
        offsets = json.loads(self._plan.read_text())["offsets"]
        self._results = results
        self._targets = [
            self._format.target(self._pixels, *pair) for pair in zip(results, offsets, strict=True)
        ]

    def done(self) -> set[int]:
        """Return the tiles in the logs, and drop any entry that a kill cut short."""
        found: set[int] = set()
        for log in self._folder.glob("done.*"):
            os.truncate(log, log.stat().st_size // 8 * 8)
            found.update(np.fromfile(log, "<i8").tolist())
        return {number - 1 for number in found if number}  # a power cut can leave zeros

    def write(self, number: int, stack: int, volume: int, box: Box, image: Array) -> None:
        """Write tile `number`, an image (channels, depth, height, width), to a box (z, y, x)."""
        layout = self._results[stack].layout
        self._targets[stack][layout.locate(volume, box)] = layout.to_file(image)
        with self._lock:
            self._written.append(number)
            if is_due := time.monotonic() - self._noted_at > _SECONDS_BETWEEN_NOTES:
                self._noted_at = float("inf")
        if is_due:  # in the background, since it waits for the disk
            threading.Thread(target=self._note_quietly, daemon=True).start()

    def note(self) -> None:
        """Wait until the written tiles are on the disk, and then log them."""
        with self._noting:
            self._require_no_failure()
            with self._lock:
                numbers, self._written = self._written, []
            if numbers and self._pixels.exists():
                try:
                    sync(self._pixels)
                except OSError as error:  # the system tells of a lost write only once
                    self._failure = error
                    raise
                _drop_from_cache(self._pixels)
                with self._log.open("ab") as log:
                    log.write((np.array(numbers, "<i8") + 1).tobytes())
            self._noted_at = time.monotonic()

    def _note_quietly(self) -> None:
        with contextlib.suppress(OSError):  # a tile that is not logged is only computed again
            self.note()

    def publish(self) -> None:
        """Give the finished result its name."""
        with self._noting:
            self._require_no_failure()
            finished, replaced = self._format.finish(self._pixels, self._results), self._folder / "replaced"
            sync(finished)
            if not finished.is_dir():
                require_writable(self.final)
            elif self.final.exists():
                self.final.rename(replaced)
            finished.replace(self.final)
            self._pixels.unlink(missing_ok=True)
            shutil.rmtree(replaced, ignore_errors=True)

    def read(self, box: Box) -> Array:
        """Return a box (z, y, x) of what was written to the first volume."""
        layout = self._results[0].layout
        return layout.from_file(self._targets[0][layout.locate(0, box)])

    def drop_pixels(self) -> None:
        with self._noting:
            self._pixels.unlink(missing_ok=True)

    def _require_no_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _discard(self) -> None:
        self._plan.unlink(missing_ok=True)  # first, or a kill could leave a plan that looks finished
        if self._folder.exists():
            shutil.rmtree(self._folder)


def _drop_from_cache(path: Path) -> None:
    """Let the system reuse the memory of what has reached the disk, or a long run would fill its cache."""
    if sys.platform == "linux" and path.is_file():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

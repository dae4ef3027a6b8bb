"""The machine's NVIDIA cards: what each can do, and which extra suits it, even if CuPy cannot use it."""

import contextlib
import os
import re
import subprocess
import sys
from typing import NamedTuple

_QUERY = "nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"
_LINE = re.compile(r"^(.+), (\d+\.\d+), ([\d.]+)\s*$", re.MULTILINE)
_UNKNOWN = 0, 0  # the capability of a card whose driver does not answer
_TIMEOUT = 10  # seconds
_FIRST_DRIVERS = {13: 580, 12: 525}  # by CUDA's major version


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    cuda: int  # the newest major version that its driver runs

    def __str__(self) -> str:
        if self.capability == _UNKNOWN:
            return self.name
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"

    @property
    def has_bfloat16(self) -> bool:
        """Whether its tensor cores take bfloat16 and TF32."""
        return self.capability >= (8, 0)

    @property
    def has_fast_tf32(self) -> bool:
        """Whether three TF32 products are known to take less time than one in float32."""
        return self.capability == (9, 0)

    def install(self) -> str:
        """Return what to install for it."""
        if self.capability == _UNKNOWN:
            return "its driver does not answer; update it, or restart the machine if it has just been updated"
        if self.capability < (5, 0):
            return "CUDA 12 and 13 do not support this card"
        if self.cuda < 12:
            return f'update the driver to {_FIRST_DRIVERS[12]} or later, and pip install "tapegraph[cuda12]"'
        return f'pip install "tapegraph[cuda{13 if self.cuda >= 13 and self.capability >= (7, 5) else 12}]"'

    def limits(self) -> list[str]:
        """Return what is slower on it than on a recent card."""
        if self.has_bfloat16 or self.capability == _UNKNOWN:
            return []
        if self.capability >= (7, 0):
            cores = 'its tensor cores take only float16, so use tg.autocast("float16") and a tg.GradScaler'
        else:
            cores = "it has no tensor cores, so tg.autocast saves only memory"
        old = ["cuDNN 9.11 and later do not run on it"] if self.capability < (7, 5) else []
        return [cores, "attention keeps all its scores, since cuDNN's needs compute capability 8.0", *old]


def from_cupy(number: int) -> Card:
    """Return the card that CuPy knows by that number."""
    runtime = sys.modules["cupy"].cuda.runtime
    known = runtime.getDeviceProperties(number)
    return Card(known["name"].decode(), (known["major"], known["minor"]), runtime.driverGetVersion() // 1000)


def present() -> list[Card]:
    """Return the cards that CuPy sees, or else those that the driver's own tool does."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    # These mean that there is no CuPy, or none that works with the driver.
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        return list(map(from_cupy, range(sys.modules["cupy"].cuda.runtime.getDeviceCount())))
    try:
        done = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_TIMEOUT)
    except (OSError, subprocess.SubprocessError):
        return []
    if re.search("version mismatch|compute_cap", done.stdout + done.stderr):  # too new a library, or too old
        return [Card("the NVIDIA card", _UNKNOWN, 0)]
    found = [_from_line(*match) for match in _LINE.findall(done.stdout)]
    chosen = [int(n) for n in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if n.isdecimal()]
    return [found[n] for n in chosen if n < len(found)] or found


def _from_line(name: str, capability: str, driver: str) -> Card:
    (major, minor), release = map(int, capability.split(".")), int(driver.partition(".")[0])
    cuda = max([version for version, first in _FIRST_DRIVERS.items() if release >= first], default=11)
    return Card(name, (major, minor), cuda)

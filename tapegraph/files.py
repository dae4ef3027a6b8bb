"""Writing a file so that a failure leaves the old one whole."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """Have `write` fill a file beside `path`, and then put that in its place."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {os.fspath(path)!r}: the folder {str(target.parent)!r} does not exist"
        )
    if target.exists() and not target.is_file():
        raise (IsADirectoryError if target.is_dir() else OSError)(
            f"cannot write {os.fspath(path)!r}: it is not a file"
        )
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.touch()
        mode = (target if target.exists() else temporary).stat().st_mode
        write(temporary)
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.chmod(mode)
        temporary.replace(target)
    except OSError as error:
        raise type(error)(f"cannot write {os.fspath(path)!r}: {error.strerror or error}") from error
    finally:
        temporary.unlink(missing_ok=True)

"""Loading NVIDIA's optional libraries. One that is absent is no fault, but one that fails gets a warning."""

import functools
from collections.abc import Callable
from typing import Any

from tapegraph.backend import devices
from tapegraph.utils import source

failures: dict[str, str] = {}  # by a library's name, the cause of its first failure


def optional(name: str, module: str) -> Callable[[Callable[[], Any]], "functools._lru_cache_wrapper[Any]"]:
    """Make a function that loads a library run once, and give None if that fails or `module` is absent."""

    def decorate(load: Callable[[], Any]) -> "functools._lru_cache_wrapper[Any]":
        @functools.wraps(load)
        def library() -> Any:
            try:
                return load()
            except MemoryError:  # this is not cached, since a later try may succeed
                raise
            except Exception as error:
                if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                    report_failure(name, error)
                return None

        return functools.cache(library)

    return decorate


def report_failure(name: str, error: Exception) -> None:
    """Warn of a library's first failure."""
    if name not in failures:
        failures[name] = f"{type(error).__name__}: {str(error).strip()}"
        source.warn(
            f"{name} is installed but does not work, so slower code takes its place. {failures[name]}\n"
            f"For the right libraries: {devices.what_to_install()}"
        )

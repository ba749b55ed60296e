"""The stages of a build: how long each took, and which one failed."""

from __future__ import annotations

import contextlib
import io
import re
import time
import warnings
from collections.abc import Iterator

from farm.core.errors import BuildFailed, FarmError, OutOfMemory

_LONGEST_MESSAGE = 500


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            # TVM's Python code prints and warns as it goes.
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                yield
        except FarmError:
            raise
        except MemoryError as error:
            raise OutOfMemory(f'the machine that compiles ran out of memory at "{name}": {error}') from error
        except Exception as error:
            raise BuildFailed(f'the build failed at "{name}": {sentence(error)}') from error
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


def sentence(error: BaseException) -> str:
    """TVM's messages can hold whole functions."""
    text = re.split(r"\n(?:The IR with diagnostic|# from tvm|Stack trace)", str(error))[0]
    cause = re.search(r"^Error message: .*", str(error), re.MULTILINE)
    return " ".join(f"{text} {cause[0] if cause else ''}".split())[:_LONGEST_MESSAGE] or type(error).__name__

"""The stages of a build: how long each took, and which one failed."""

from __future__ import annotations

import contextlib
import re
import time
import warnings
from collections.abc import Iterator

from farm.core.errors import BuildFailed, FarmError, OutOfMemory

_LONGEST_MESSAGE = 800


class Stages:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):  # TVM's Python code warns as it goes.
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
    """TVM's messages can hold whole functions, with the reason after them. The log has it all."""
    text = str(error).partition("\nStack trace")[0]
    # A printed function is its decorator and `def`, and then indented lines.
    first = r"# from tvm|# Metadata|@[TRI]\.|def \w+\(|class \w+|The IR with diagnostic"
    printed = rf"^(?:{first}).*\n(?:(?:[ \t].*)?\n)*"
    text = " ".join(re.sub(printed, "", text + "\n", flags=re.MULTILINE).split())
    half = _LONGEST_MESSAGE // 2
    return (text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}") or type(error).__name__

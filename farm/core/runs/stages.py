"""The stages of a build: how long each took, and which one failed."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
import warnings
from collections.abc import Iterator

from farm.core.errors import BuildFailed, FarmError, OutOfMemory

_LONGEST_MESSAGE = 800
# A printed function is its decorator and `def`, and then indented lines.
_PRINTED_FUNCTION = re.compile(
    r"^(?:# from tvm|# Metadata|@[TRI]\.|def \w+\(|class \w+|The IR with diagnostic).*\n(?:(?:[ \t].*)?\n)*",
    re.MULTILINE,
)
_PRINTED_CALL = re.compile(r"\b([TRI]|ir)\.([\w.]+)\(")
_CHECK = r"(?:\w*Error: )?Check failed: "
_REWORDINGS = (
    (r"(?:\[[\d:]+\] |Exception from |Check '.*?' failed at )?[\w./-]+\.(?:cc|cpp|h|hpp):\d+: ?", ""),
    (_CHECK + r".*?(?: is false ?:| \([^()]* vs\. [^()]*\) ?:) (?=\S)", ""),
    (_CHECK + ".*", "TVM stopped at a case that it does not handle"),
    (r"\bInternalError: ", ""),
    (r"CodeGenVM cannot emit this Relax operator.*Offending call:", "TVM has no code for its operator"),
    (r"\bT\.(?:u?int|b?float)\d+\(([^()]*)\)", r"\1"),
    (r"\bT\.((?:u?int|b?float)\d+|bool)\b", r"\1"),
    (r"\bR\.shape\((\[[^]]*\])\)", r"\1"),
    (r'\bR\.Tensor\(\(([^()]*?),?\), dtype="(\w+)"\)', r"\2[\1]"),
    (r'metadata\["[\w.]+"\]\[\d+\]', "a constant"),
)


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
    """Return an error's reason, without the code that TVM prints around it. The log has it all."""
    text = str(error).partition("\nStack trace")[0]
    text = plain(_PRINTED_FUNCTION.sub("", text + "\n"))
    half = _LONGEST_MESSAGE // 2
    return (text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}") or type(error).__name__


def plain(message: str) -> str:
    """Return a library's message on one line, without its failed conditions, source lines and printed IR."""
    text = " ".join(message.split())
    for pattern, replacement in _REWORDINGS:
        text = re.sub(pattern, replacement, text)
    while found := _PRINTED_CALL.search(text):
        rest = text[found.end() :]
        depths = itertools.accumulate((each == "(") - (each == ")") for each in rest)
        inside = rest[: next((place for place, depth in enumerate(depths) if depth < 0), len(rest))]
        named = re.search(r'name(?:_hint)?="(?:relax\.)?([^"]+)"', inside) if found[1] == "ir" else None
        text = text[: found.start()] + (named[1] if named else found[2]) + rest[len(inside) + 1 :]
    return text.strip()

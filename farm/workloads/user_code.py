"""Finds and calls functions in users' Python files."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import linecache
import symtable
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from farm.core.errors import BuildFailed, InputError, suggestion
from farm.core.runs.stages import sentence
from farm.core.runs.workload import UserFunction
from farm.workloads.tensors import Array


def check(target: UserFunction) -> None:
    """Without running the file."""
    try:
        source = target.file.read_bytes()
        table = symtable.symtable(source, str(target.file), "exec")  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"cannot read {target.file}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{target.file} is not valid Python: {error}") from None
    names = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()]
    if target.function not in names and b"import *" not in source:
        hint = suggestion(target.function, names)
        raise InputError(f'{target.file} has no function "{target.function}"; {hint}')


class UserCode:
    """Reads and runs each file once, however many of its functions are called."""

    def __init__(self) -> None:
        self._modules: dict[Path, types.ModuleType] = {}

    @contextlib.contextmanager
    def function(self, target: UserFunction) -> Iterator[Any]:
        """What it raises is turned into a sentence that gives the user's line."""
        sys.path.insert(0, str(target.file.parent))
        try:
            yield getattr(self._modules.get(target.file) or self._run(target.file), target.function)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(target.file)]
            what = sentence(error)
            raise BuildFailed(
                f"{target.file}{''.join(lines[-1:])}: {type(error).__name__}: {what}"
            ) from error
        finally:
            sys.path.remove(str(target.file.parent))

    def argument_count(self, target: UserFunction) -> int | None:
        """How many arguments the function requires; None if it takes any number."""
        with self.function(target) as function:
            parameters = inspect.signature(function).parameters.values()
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return None
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return sum(parameter.default is parameter.empty for parameter in positional)

    def arrays(self, target: UserFunction, inputs: Iterable[Array]) -> list[Array]:
        """Call a NumPy reference."""
        with self.function(target) as function:
            returned = function(*[array.copy() for array in inputs])
            return [np.asarray(a) for a in (returned if isinstance(returned, tuple | list) else [returned])]

    def _run(self, file: Path) -> types.ModuleType:
        source, name = file.read_bytes(), f"farm_user_code_{len(self._modules)}"
        code = compile(source, file, "exec", dont_inherit=True)
        # TVMScript reads a function's source back. An entry without a time is not read from disk again.
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[str(file)] = (len(source), None, lines, str(file))
        module = self._modules[file] = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(file)
        exec(code, vars(module))
        return module

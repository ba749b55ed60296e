"""Finds and calls functions in users' Python files."""

from __future__ import annotations

import contextlib
import inspect
import symtable
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from farm.core.errors import BuildFailed, InputError, suggestion
from farm.core.workload import Tensor, UserFunction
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


@contextlib.contextmanager
def loaded(target: UserFunction) -> Iterator[Any]:
    """The function, with what it raises turned into a sentence that gives the user's line."""
    # TVMScript reads a function's source back through its module.
    module = sys.modules["farm_user_code"] = types.ModuleType("farm_user_code")
    module.__file__ = str(target.file)
    sys.path.insert(0, str(target.file.parent))
    try:
        exec(compile(target.file.read_bytes(), target.file, "exec", dont_inherit=True), vars(module))
        yield getattr(module, target.function)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(target.file)]
        what = " ".join(str(error).split())[:600]
        raise BuildFailed(f"{target.file}{''.join(lines[-1:])}: {type(error).__name__}: {what}") from None
    finally:
        sys.path.remove(str(target.file.parent))


def argument_count(target: UserFunction) -> int | None:
    """How many arguments the function requires; None if it takes any number."""
    with loaded(target) as function:
        parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(parameter.default is parameter.empty for parameter in positional)


def expected(target: UserFunction, inputs: Sequence[Array], outputs: Sequence[Tensor]) -> list[Array]:
    """Call a NumPy reference."""
    with loaded(target) as function:
        returned = function(*[array.copy() for array in inputs])
        several = isinstance(returned, tuple | list)
        arrays = [np.asarray(array) for array in (returned if several else [returned])]
    got, wanted = [list(array.shape) for array in arrays], [list(tensor.shape) for tensor in outputs]
    if got != wanted:
        raise BuildFailed(
            f"{target.file}: {target.function} returns the shapes {got}, but the outputs are {wanted}"
        )
    return [array.astype(tensor.dtype) for array, tensor in zip(arrays, outputs, strict=True)]

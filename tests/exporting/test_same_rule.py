"""An export's `run` must judge outputs as the farm does."""

import ctypes
import platform

import numpy as np
import pytest

from farm.core.artifact import Reference
from farm.core.errors import WrongResult
from farm.exporting.contents import SOURCES, expectation
from farm.measure.verify import verify
from farm.toolchain import plugins, zig


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


@pytest.fixture(scope="module")
def verdicts():
    arguments = ["-shared", "-fPIC", "-O2", "-isystem", plugins.ffi_headers(), SOURCES / "verify.c", "-lm"]
    library = ctypes.CDLL(str(zig.build_native("verify.so", SOURCES, "cc", platform.machine(), arguments)))
    library.verify.restype = ctypes.c_bool

    def both(got, want, tolerance, cosine=None):
        try:
            in_python = verify([got], [want], Reference("numpy", tolerance, cosine)) is not None
        except WrongResult:
            in_python = False
        arrays = [
            Array(a.ctypes.data, *map(int, expectation(a, 0, None).split()[:2]), 1) for a in (got, want)
        ]
        rule = (ctypes.c_double * 3)(*map(float, expectation(want, tolerance, cosine).split()[2:5]))
        in_c = library.verify(*arrays, ctypes.c_size_t(want.size), rule, ctypes.create_string_buffer(512))
        return in_python, in_c

    return both


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2), ("float64", 1e-4)])
def test_random_outputs_near_the_limit_get_one_verdict(verdicts, dtype, tolerance):
    generator, found = np.random.default_rng(0), []
    for _ in range(1500):
        size, scale = generator.choice([1, 9, 400]), 10 ** generator.uniform(-5, 3)
        want = generator.normal(size=size) * scale
        noisy = generator.random(size) < generator.choice([0.02, 1])
        got = want + noisy * generator.normal(size=size) * scale * tolerance * 10 ** generator.uniform(-2, 1)
        masked = generator.random(size) < generator.choice([0, 0, 0.5])
        got[masked] = want[masked] = generator.choice([0, -10000, -np.inf])
        cosine = 1 - tolerance**2 if generator.random() < 0.1 else None
        found.append(verdicts(got.astype(dtype), want.astype(dtype), tolerance, cosine))
    assert set(found) == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("got", "want", "passes"),
    [
        (np.float32([np.nan]), np.float32([np.nan]), False),
        (np.float16([np.inf]), np.float32([np.inf]), True),
        (np.float16([np.inf]), np.float32([1]), False),
        (np.int64([2**60 + 1]), np.int64([2**60]), False),
        (np.int32([-3]), np.int64([-3]), True),
        (np.uint8([200]), np.float32([200]), True),
        (np.array([True, False]), np.array([True, True]), False),
        (np.float32([]), np.float32([]), True),
    ],
)
def test_special_values_get_one_verdict(verdicts, got, want, passes):
    assert verdicts(got, want, 1e-4) == (passes, passes)

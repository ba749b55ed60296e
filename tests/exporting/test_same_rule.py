"""An export's `run` must judge outputs as the farm does."""

import ctypes
import platform

import numpy as np
import pytest

from farm.core.errors import WrongResult
from farm.core.runs.artifact import Reference
from farm.core.runs.deviations import deviations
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
    library.verify.restype = library.verify_noise.restype = ctypes.c_bool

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

    def with_noise(got, want, limits):
        try:
            in_python = verify([got], [want], Reference("numpy", 0, noise=(limits,))) is not None
        except WrongResult:
            in_python = False
        arrays = [
            Array(a.ctypes.data, *map(int, expectation(a, 0, None).split()[:2]), 1) for a in (got, want)
        ]
        shape, line = (ctypes.c_int64 * want.ndim)(*want.shape), " ".join(map(str, limits)).encode()
        return in_python, library.verify_noise(
            *arrays, shape, want.ndim, line, ctypes.create_string_buffer(512)
        )

    both.with_noise = with_noise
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


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("shape", [(), (7,), (2, 5, 3)])
def test_each_figure_of_the_noise_has_one_limit(verdicts, shape, dtype):
    want = np.asarray(np.random.default_rng(0).integers(-50, 50, shape), dtype)
    got = np.asarray(want + np.random.default_rng(1).integers(1, 4, shape), dtype)
    figures = np.array(deviations(got, want))
    assert verdicts.with_noise(got, want, (figures * 1.001).tolist()) == (True, True)
    for lowered in np.eye(len(figures)):
        assert verdicts.with_noise(got, want, (figures * (1.001 - lowered / 500)).tolist()) == (False, False)

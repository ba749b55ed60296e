"""One model of the operators that can mishandle NaN, infinities and zeros, and what NumPy makes of each."""

import itertools
import re

import numpy as np
from scipy import special

from tests.compiler import onnx_models

TYPES = {"float16": "float16", "float32": "float", "float64": "double"}
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "six": 6}
LENGTH = 45
"""No vector divides it, and a GPU shares a sum of this length among threads."""


def softplus(x):
    return np.logaddexp(x, 0)


def top(rows):
    return np.sort(rows)[:, ::-1][:, :3]


def pooled(rows):
    """As in onnxruntime, a window's maximum is never below the lowest finite number."""
    windows = np.lib.stride_tricks.sliding_window_view(rows, 3, axis=1)
    return np.maximum(windows.max(axis=2), np.finfo(rows.dtype).min)


OF_VALUES = {
    "y = Exp(x)": np.exp,
    "t = Exp(x) u = Add(t, one) y = Log(u)": lambda x: np.log(np.exp(x) + 1),
    "y = Log(x)": np.log,
    "y = Sigmoid(x)": special.expit,
    "y = Tanh(x)": np.tanh,
    "y = Erf(x)": special.erf,
    "y = Gelu(x)": lambda x: x * special.ndtr(x),
    "y = Softplus(x)": softplus,
    "y = Mish(x)": lambda x: x * np.tanh(softplus(x)),
    "y = Elu(x)": lambda x: np.where(x < 0, np.expm1(x), x),
    "y = Sinh(x)": np.sinh,
    "y = Relu(x)": lambda x: np.where(x < 0, 0, x),
    "y = LeakyRelu <alpha = 0.5> (x)": lambda x: np.where(x < 0, x / 2, x),
    "y = ThresholdedRelu(x)": lambda x: np.where(x > 1, x, 0),
    "y = HardSigmoid(x)": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "y = Clip(x, zero, six)": lambda x: np.where(x < 0, 0, np.where(x > 6, 6, x)),
    "y = Min(one, x)": lambda x: np.minimum(1, x),
    "y = Sign(x)": np.sign,
    "y = Pow(two, x)": np.exp2,
    "y = Mul(x, zero)": lambda x: x * 0,
    "y = Div(zero, x)": lambda x: 0 / x,
    "y = Div(x, zero)": lambda x: x / 0,
    "t = Equal(x, x) y = CastLike(t, x)": lambda x: ~np.isnan(x),
    "t = Less(x, one) u = Not(t) y = CastLike(u, x)": lambda x: ~(x < 1),
    "t = Cast <to = 9> (x) y = CastLike(t, x)": lambda x: x != 0,
}
SIGNED_ZEROS = [text for text in OF_VALUES if any(name in text for name in ("Relu", "Clip", "Mul", "Div"))]
OF_PAIRS = {"y = Max(a, b)": np.maximum, "y = Min(a, b)": np.minimum, "y = Pow(a, b)": np.power}
OF_ROWS = {
    "y = ReduceMax(r, last)": lambda r: r.max(1, keepdims=True),
    "y = ReduceMin(r, last)": lambda r: r.min(1, keepdims=True),
    "t = Transpose(r) y = ReduceMax(t, first)": lambda r: r.max(1)[None],
    "y = ReduceLogSumExp(r, last)": lambda r: np.logaddexp.reduce(r.astype("float64"), 1, keepdims=True),
    "y = Softmax(r)": lambda r: special.softmax(r.astype("float64"), 1),
    "t = ArgMax <axis = 1> (r) y = CastLike(t, r)": lambda r: r.argmax(1, keepdims=True),
    "t = ArgMin <axis = 1> (r) y = CastLike(t, r)": lambda r: r.argmin(1, keepdims=True),
    "t = Unsqueeze(r, last) u = MaxPool <kernel_shape = [3]> (t) y = Squeeze(u, last)": pooled,
    "y, t = TopK(r, three)": top,
}
FUSED = {
    "t = MatMul(c, ones) y = Relu(t)": lambda c: np.maximum(c @ np.ones((8, 16), c.dtype), 0),
    "t = Reshape(c, image) u = Conv(t, filters) v = Clip(u, zero, six) y = Flatten(v)": lambda c: np.clip(
        c @ np.ones((8, 16), c.dtype), 0, 6
    ),
}


def inputs(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny, 0.5, 1, 3, 11, 20, 50, 87, 88.5, 88.72, 89, 100, 104, 1e4, limits.max, np.inf]
    values = np.array([[np.nan, *sizes, *(-float(size) for size in sizes)]], dtype)
    few = [np.nan, -np.inf, -1, 0, 2, np.inf]
    a, b = np.array(list(itertools.product(few, few)), dtype).T[:, None]
    rows = np.array(
        [
            [odd if column == place else usual for column in range(LENGTH)]
            for usual, odd, place in itertools.product([-np.inf, 1], [*few[:3], np.inf], [0, 21, LENGTH - 1])
        ],
        dtype,
    )
    channels = np.pad(np.array(few, dtype)[:, None], [(0, 0), (3, 4)])
    return {"x": values, "a": a.copy(), "b": b.copy(), "r": rows, "c": channels}


def expected(dtype):
    """Return each case's result, by its text."""
    x, a, b, r, c = inputs(dtype).values()
    tables = [(OF_VALUES, [x]), (OF_PAIRS, [a, b]), (OF_ROWS, [r]), (FUSED, [c])]
    with np.errstate(all="ignore"):
        found = {
            text: np.asarray(rule(*args), dtype) for table, args in tables for text, rule in table.items()
        }
    # onnxruntime, which the build asks for its reference, has few of these in float64.
    lacking = ("Erf", "Gelu", "Softplus", "Mish", "Elu", "Sinh", "dRelu", "HardSigmoid", "Conv")
    return {
        text: result
        for text, result in found.items()
        if dtype != "float64" or not any(name in text for name in lacking)
    }


def write(folder, dtype):
    """Return the model, and a file of tame inputs for its build, which takes no reference with NaN."""
    given, cases, kind = inputs(dtype), expected(dtype), TYPES[dtype]
    nodes = [re.sub(r"\b[tuvy]\b", rf"\g<0>{number}", text) for number, text in enumerate(cases)]
    parameters = ", ".join(f"{kind}{list(array.shape)} {name}" for name, array in given.items())
    results = ", ".join(f"{kind}[?, ?] y{number}" for number in range(len(cases)))
    weights = {name: np.array(number, dtype) for name, number in NUMBERS.items()}
    weights |= {"ones": np.ones((8, 16), dtype), "filters": np.ones((16, 8, 1, 1), dtype)}
    weights |= {"first": [0], "last": [1], "three": [3], "image": [-1, 8, 1, 1]}
    graph = f"({parameters}) => ({results}) {{ {' '.join(nodes)} }}"
    np.savez(folder / "tame.npz", **{name: np.ones_like(array) for name, array in given.items()})
    return onnx_models.write(folder / "special.onnx", graph, 21, 10, **weights), folder / "tame.npz"

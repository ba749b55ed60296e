"""Rules for the operators that TVM lacks, gets wrong, or makes slow. A family is one file, listed here."""

from farm.compiler.frontend.onnx_graph.operators import (
    arithmetic,
    control,
    convolution,
    indexing,
    microsoft,
    microsoft_attention,
    movement,
    normalization,
    pooling,
    quantized,
    randomness,
    recurrent,
    resize,
    scanned_lstm,
    selection,
    sequences,
    signal,
)
from farm.compiler.frontend.onnx_graph.values import Rule

RESOLVED: dict[str, Rule] = control.RULES | scanned_lstm.RULES | sequences.RULES | randomness.RULES
"""These see their node first, even if its inputs are constants."""

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **convolution.RULES,
    **indexing.RULES,
    **microsoft.RULES,
    **microsoft_attention.RULES,
    **movement.RULES,
    **normalization.RULES,
    **pooling.RULES,
    **quantized.RULES,
    **recurrent.RULES,
    **resize.RULES,
    **selection.RULES,
    **signal.RULES,
}

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
_SIZE_SECOND = (
    *("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Squeeze", "Unpack", "Unsqueeze"),
    *(f"Reduce{kind}" for kind in _REDUCTIONS),
)
SIZE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(_SIZE_SECOND, (1,)),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
}
"""These inputs are fixed to the sample's values, unless they are constants. Rules fix others themselves."""

IN_FLOAT32 = frozenset(
    {
        *("LogSoftmax", "LpNormalization", "LRN", "ReduceL2", "ReduceLogSumExp", "SoftmaxCrossEntropyLoss"),
        *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Cosh", "Sinh"),
    }
)
"""On float16, their inner values would overflow or vanish, or TVM has no code for them."""

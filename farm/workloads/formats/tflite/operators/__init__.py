"""The translation of each TFLite operator. A family is one file, listed here."""

from farm.workloads.formats.tflite.layer import Rule
from farm.workloads.formats.tflite.operators import (
    arithmetic,
    control,
    detection,
    images,
    indexing,
    movement,
    products,
    recurrent,
    reductions,
    stablehlo,
)

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **control.RULES,
    **detection.RULES,
    **images.RULES,
    **indexing.RULES,
    **movement.RULES,
    **products.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **stablehlo.RULES,
}

MOVES = frozenset((*movement.RULES, "GATHER", "GATHER_ND")) - {"SHAPE", "RANK"}
"""These treat the real and the imaginary part of a complex tensor alike."""

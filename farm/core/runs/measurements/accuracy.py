"""How near the outputs are to their reference."""

from farm.core.runs.measurements.quantity import Quantity

COSINE = Quantity(
    "cosine",
    "ratio",
    "The cosine similarity of the worst output to its reference.",
    lambda result: [result.accuracy.cosine] if result.accuracy else [],
    better="higher",
)
QUANTITIES = (COSINE,)

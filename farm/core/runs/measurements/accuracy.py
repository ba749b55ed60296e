"""How near the outputs are to their reference, and to the labels."""

from farm.core.runs.measurements.quantity import Quantity

COSINE = Quantity(
    "cosine",
    "ratio",
    "The cosine similarity of the worst output to its reference.",
    lambda result: [result.accuracy.cosine] if result.accuracy else [],
    better="higher",
)
SCORE = Quantity(
    "score",
    "ratio",
    "The score on the workload's samples, or without labels the agreement with the float model.",
    lambda result: [result.score.value] if result.score else [],
    better="higher",
    interval=lambda result: result.score.interval if result.score else None,
)
QUANTITIES = (COSINE, SCORE)

"""How fast the calls are."""

from __future__ import annotations

import statistics

from farm.core.runs.measurements.intervals import process_medians
from farm.core.runs.measurements.quantity import Quantity

TIME = Quantity(
    "time",
    "seconds",
    "The median time of one call.",
    lambda r: process_medians(r.processes),
    median=statistics.median,
)
THROUGHPUT = Quantity(
    "items",
    "per_second",
    "The batch size divided by the time of one call.",
    lambda r: [r.batch / seconds for seconds in process_medians(r.processes)] if r.batch else [],
    better="higher",
    median=lambda rates: 1 / statistics.median(1 / rate for rate in rates),
)
QUANTITIES = (TIME, THROUGHPUT)

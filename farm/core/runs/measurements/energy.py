"""What a call costs in energy, on a device that has a counter."""

import statistics

from farm.core.runs.measurements.quantity import Quantity

ENERGY = Quantity(
    "energy_per_call",
    "joules",
    "The energy that the device used during one call.",
    lambda result: [process.energy_per_call_joules for process in result.processes],
    median=statistics.median,
)
QUANTITIES = (ENERGY,)

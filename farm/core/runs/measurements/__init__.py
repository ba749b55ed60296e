"""All that a result is measured by. JSON, CSV, history, metrics, reports, rankings and the gate take each."""

from farm.core.runs.measurements import accuracy, energy, footprint, speed
from farm.core.runs.measurements.quantity import Measurement, Quantity

QUANTITIES = (*speed.QUANTITIES, *footprint.QUANTITIES, *energy.QUANTITIES, *accuracy.QUANTITIES)

__all__ = ["QUANTITIES", "Measurement", "Quantity"]

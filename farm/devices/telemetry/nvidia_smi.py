"""NVIDIA GPUs, named `gpu0`, `gpu1`… in nvidia-smi's order, which is the PCI bus's."""

from __future__ import annotations

import csv
import re
from collections.abc import Mapping

from farm.core.lab.device import Backend, Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.conditions import HEAT
from farm.devices.telemetry.files import Files, celsius, number, positive, present, ratio

# One field that a driver does not know fails the whole query, so these are all long established.
_FIELDS = (
    "index",
    "uuid",
    "persistence_mode",
    "temperature.gpu",
    "power.draw",
    "utilization.gpu",
    "clocks.sm",
    "clocks.mem",
    "clocks_throttle_reasons.active",
)
SCRIPT = f"""
limited nvidia-smi.csv nvidia-smi --query-gpu={",".join(_FIELDS)} --format=csv
"""

_IDLE, _POWER_CAP = 0x1, 0x4
_REASONS = {
    _POWER_CAP: "power cap",
    0x8: "hardware slowdown",
    0x20: f"{HEAT} (driver)",
    0x40: f"{HEAT} (hardware)",
    0x80: "power brake",
}
# GeForce cards report the power cap while they rest.
_WORKING = 0.5

Row = Mapping[str, str]


def read(files: Files, device: Device) -> Telemetry:
    gpus = _rows(files.text("nvidia-smi.csv"))
    hertz = {}
    for name, row in gpus.items():
        hertz[name] = positive(_value(row, "clocks.current.sm", 1e6))
        hertz[f"{name}/memory"] = positive(_value(row, "clocks.current.memory", 1e6))
    own = _own(gpus, device)
    reasons = None if own is None else _reasons(own)
    return Telemetry(
        temperature_celsius=present(
            {name: celsius(_value(row, "temperature.gpu")) for name, row in gpus.items()}
        ),
        power_watts=present({name: _value(row, "power.draw") for name, row in gpus.items()}),
        utilization_ratio=present({name: _utilization(row) for name, row in gpus.items()}),
        frequency_hertz=present(hertz),
        throttled=None if reasons is None else bool(reasons),
        throttle_reasons=reasons or (),
    )


def warnings(snapshot: Mapping[str, str], device: Device) -> tuple[str, ...]:
    own = _own(_rows(Files(snapshot).text("nvidia-smi.csv")), device)
    if own is None or own.get("persistence_mode") != "Disabled":
        return ()
    return ("persistence mode is off, so each process starts the driver again. Run `sudo nvidia-smi -pm 1`.",)


def _rows(text: str) -> dict[str, Row]:
    """By name. Warnings and the errors of lost GPUs stand between the rows."""
    header: list[str] = []
    gpus: dict[str, Row] = {}
    for cells in csv.reader(text.splitlines(), skipinitialspace=True, quoting=csv.QUOTE_NONE):
        names = [cell.partition(" [")[0].strip().replace("_throttle_", "_event_") for cell in cells]
        if "temperature.gpu" in names:
            header = names
        elif header and len(cells) == len(header):
            row = dict(zip(header, map(str.strip, cells), strict=True))
            gpus[f"gpu{row.get('index', len(gpus))}"] = row
    return gpus


def _value(row: Row, field: str, scale: float = 1) -> float | None:
    value = number(row.get(field, "").partition(" ")[0])
    return None if value is None else value * scale


def _utilization(row: Row) -> float | None:
    percent = _value(row, "utilization.gpu")
    return None if percent is None else ratio(percent / 100)


def _own(gpus: Mapping[str, Row], device: Device) -> Row | None:
    if device.backend is Backend.CPU or (device.backend is Backend.OPENCL and device.allow_cpu_opencl):
        return None
    visible = device.env.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return gpus.get(f"gpu{device.index}")
    listed = [word.strip() for word in visible.split(",")]
    wanted = listed[device.index] if device.index < len(listed) else ""
    if wanted.startswith("GPU-"):
        return next((row for row in gpus.values() if row.get("uuid", "").startswith(wanted)), None)
    return gpus.get(f"gpu{wanted}")


def _reasons(row: Row) -> tuple[str, ...] | None:
    mask = row.get("clocks_event_reasons.active", "")
    if not re.fullmatch("0x[0-9a-fA-F]+", mask):
        return None
    bits = int(mask, 16)
    utilization = _utilization(row)
    if bits & _IDLE or (utilization is not None and utilization < _WORKING):
        bits &= ~_POWER_CAP
    return tuple(reason for bit, reason in _REASONS.items() if bits & bit)

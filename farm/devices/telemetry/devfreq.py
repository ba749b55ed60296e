"""Clock, governor and load of a Mali or other GPU that is part of the chip."""

from __future__ import annotations

import re

from farm.core.lab.device import Backend, Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, number, positive, present, ratio, unique

# Its neighbours are memory controllers and NPUs. Jetsons name the GPU after its chip.
_GPUS = ("gpu", "mali", "gp10b", "gv11b", "ga10b", "kgsl")

SCRIPT = f"""
for unit in sys/class/devfreq/*; do
    case $unit in {"|".join(f"*{name}*" for name in _GPUS)})
        first "$unit/cur_freq" "$unit/governor" "$unit/load" "$unit/min_freq" "$unit/max_freq" ;;
    esac
done
first sys/devices/platform/*.mali/utilization sys/devices/*.mali/utilization
"""


def read(files: Files, device: Device) -> Telemetry:
    hertz: dict[str, float | None] = {}
    load: dict[str, float | None] = {}
    governors, fixed = {}, []
    for unit in files.find(rf"sys/class/devfreq/[^/]*({'|'.join(_GPUS)})[^/]*(?=/)"):
        name = unique("gpu", hertz)
        hertz[name] = positive(files.number(f"{unit}/cur_freq"))
        if (lowest := files.number(f"{unit}/min_freq")) and lowest == files.number(f"{unit}/max_freq"):
            fixed.append(name)
        # Rockchip writes "37@300000000Hz".
        load[name] = _percent(re.split("[@%]", files.text(f"{unit}/load"))[0])
        # The governors of a result are those that could have slowed it.
        if device.backend is not Backend.CPU and (governor := files.text(f"{unit}/governor")):
            governors[name] = governor
    for path in files.find(r"sys/devices/(platform/)?[^/]*\.mali/utilization$"):
        if load.get("gpu") is None:
            load["gpu"] = _percent(files.text(path))
    return Telemetry(
        frequency_hertz=present(hertz),
        utilization_ratio=present(load),
        governors=governors,
        fixed_clocks=tuple(fixed),
    )


def _percent(text: str) -> float | None:
    value = number(text)
    return None if value is None else ratio(value / 100)

"""Temperature and power from hardware monitors, such as coretemp, k10temp and a Jetson's INA3221."""

from __future__ import annotations

from collections.abc import Iterator

from farm.core.lab.device import Device
from farm.core.lab.telemetry import Telemetry
from farm.devices.telemetry.files import Files, celsius, present, unique

# Left alone: chips that wake a disk or wait on firmware when read, and copies of thermal zones.
SCRIPT = """
for chip in sys/class/hwmon/hwmon*; do
    first "$chip/name"
    case $line in
        drivetemp|nvme|power_meter|spd5118|jc42|dell_smm|iwlwifi*|mlx*|acpitz|*[_-]thermal) ;;
        coretemp) first "$chip/temp1_input" "$chip/temp1_label" "$chip/temp1_crit" ;;
        ina3221) first "$chip"/in[1-3]_label "$chip"/in[1-3]_input "$chip"/curr[1-3]_input ;;
        *) first "$chip"/temp*_input "$chip"/temp*_label
           first "$chip"/power*_input "$chip"/power*_average "$chip"/power*_label ;;
    esac
done
"""

_INA3221_CHANNELS = (1, 2, 3)


def read(files: Files, device: Device) -> Telemetry:
    temperatures: dict[str, float | None] = {}
    limits: dict[str, float | None] = {}
    watts: dict[str, float | None] = {}
    for chip in files.find(r"sys/class/hwmon/hwmon\d+(?=/)"):
        driver = files.text(f"{chip}/name") or chip.rpartition("/")[2]
        for sensor in files.find(rf"{chip}/temp\d+(?=_input)"):
            name = unique(_name(files, driver, sensor), temperatures)
            temperatures[name] = celsius(files.number(f"{sensor}_input", 1000))
            # Other chips' limits are often left unset, and their spare inputs float far above them.
            if driver == "coretemp" and temperatures[name] is not None:
                limits[name] = celsius(files.number(f"{sensor}_crit", 1000))
        for name, value in _rails(files, chip) if driver == "ina3221" else _meters(files, driver, chip):
            watts[unique(name, watts)] = value if value is not None and value >= 0 else None
    return Telemetry(
        temperature_celsius=present(temperatures),
        temperature_limit_celsius=present(limits),
        power_watts=present(watts),
    )


def _name(files: Files, driver: str, sensor: str) -> str:
    return f"{driver}/{files.text(f'{sensor}_label') or sensor.rpartition('/')[2]}"


def _meters(files: Files, driver: str, chip: str) -> Iterator[tuple[str, float | None]]:
    for sensor in files.find(rf"{chip}/power\d+(?=_input|_average)"):
        now, average = (files.number(f"{sensor}_{kind}", 1e6) for kind in ("input", "average"))
        yield _name(files, driver, sensor), average if now is None else now


def _rails(files: Files, chip: str) -> Iterator[tuple[str, float | None]]:
    """The chip has no power files, and its further channels are shunt voltages and their sum."""
    for channel in _INA3221_CHANNELS:
        label = files.text(f"{chip}/in{channel}_label") or f"ina3221/in{channel}"
        volts, amperes = (files.number(f"{chip}/{kind}{channel}_input", 1000) for kind in ("in", "curr"))
        if volts is not None and amperes is not None and label != "NC":
            yield label, volts * amperes

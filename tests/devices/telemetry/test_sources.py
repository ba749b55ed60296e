"""Made-up /sys trees, read through the real script."""

import dataclasses
import math
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.core.lab.device import Backend, Device
from farm.core.lab.telemetry import Telemetry
from farm.devices import snapshot
from farm.devices.telemetry import read, sources, thermal, too_hot
from tests.support.programs import need

GPU = Device("gpu", backend=Backend.OPENCL)


def under(folder, **files):
    return {f"{folder}/{name}": f"{text}\n" for name, text in files.items()}


def zone(number, kind, temp, *trips):
    folder = f"sys/class/thermal/thermal_zone{number}"
    files = under(folder, type=kind, temp=temp)
    for n, (trip, at) in enumerate(trips):
        files |= under(folder, **{f"trip_point_{n}_type": trip, f"trip_point_{n}_temp": at})
    return files


ROCKCHIP = (
    under("proc", loadavg="0.25 0.20 0.10 1/200 999", uptime="100.50 700.00")
    | under("proc", stat="cpu  100 20 30 9000 500 1 2 47 10 0\ncpu0 1 1 1 1 1 1 1 1 1 1")
    | under("proc", meminfo="MemTotal: 4 kB\nMemFree: 1 kB\nMemAvailable: 3 kB\nBuffers: 1 kB")
    | zone(0, "soc-thermal", 84100, ("passive", 75000), ("passive", 85000), ("critical", 115000))
    | under("sys/class/hwmon/hwmon0", name="soc_thermal", temp1_input=84100)
    | under("sys/class/thermal/cooling_device0", type="pwm-fan", cur_state=3)
    | under("sys/class/thermal/cooling_device1", type="cpufreq-cpu4", cur_state=2)
    | under("sys/devices/system/cpu/cpufreq/policy4", scaling_cur_freq=1800000, scaling_governor="powersave")
    | under(
        "sys/class/devfreq/fb000000.gpu",
        cur_freq=300000000,
        load="37@300000000Hz",
        governor="simple_ondemand",
    )
    | under("sys/class/devfreq/dmc", cur_freq=528000000, load="9@528000000Hz")
    | under("sys/class/devfreq/fdab0000.npu", cur_freq=1000000000, load="100@1000000000Hz")
)
JETSON = (
    zone(0, "CPU-therm", 45500, ("active", 60000), ("critical", 104500))
    | zone(1, "CV0-therm", -256000, ("passive", 99000))
    | zone(2, "PMIC-Die", 100000, ("critical", 100000))
    | under("sys/devices/platform/gpu.0", load=995)
    | under("sys/class/devfreq/17000000.ga10b", cur_freq=1300500000)
    | under("sys/class/hwmon/hwmon3", name="ina3221", in1_label="VDD_IN", in1_input=5000, curr1_input=1500)
    | under(
        "sys/class/hwmon/hwmon3", in2_label="NC", in2_input=0, curr2_input=0, in4_input=80, curr4_input=1500
    )
    | under("sys/bus/i2c/drivers/ina3221x/6-0040/iio:device0", rail_name_1="POM_5V_GPU", in_power1_input=40)
)
SERVER = (
    under(
        "sys/class/hwmon/hwmon1",
        name="coretemp",
        temp1_label="Package id 0",
        temp1_input=60000,
        temp1_crit=100000,
    )
    | under("sys/class/hwmon/hwmon2", name="nvme", temp1_input=40000)
    | under("sys/class/hwmon/hwmon3", name="amdgpu", power1_average=35000000, temp1_input=127000)
    | zone(2, "x86_pkg_temp", 61000, ("passive", 0))
    | zone(10, "x86_pkg_temp", 62000)
    | under(
        "sys/class/powercap/intel-rapl:0", name="package-0", energy_uj=5000000, max_energy_range_uj=9000000
    )
    | under("sys/class/powercap/intel-rapl:0:0", name="core", energy_uj=3000000)
    | under("sys/class/powercap/intel-rapl:0:1", name="dram", energy_uj=1000000)
    | under("sys/class/powercap/intel-rapl:1", name="psys", energy_uj=8000000)
    | under("sys/class/powercap/intel-rapl-mmio:0", name="package-0", energy_uj=5000000)
    | under(
        "sys/devices/system/cpu/cpufreq/policy0",
        scaling_governor="powersave",
        scaling_cur_freq="<unknown>",
        energy_performance_preference="balance_performance",
    )
)
PI = zone(0, "cpu-thermal", 78000, ("critical", 110000)) | under(
    "sys/devices/platform/soc/soc:firmware", get_throttled=50000
)
BOARDS = {
    "nothing": ({}, Telemetry()),
    "rockchip": (
        ROCKCHIP,
        Telemetry(
            temperature_celsius={"soc-thermal": 84.1},
            temperature_limit_celsius={"soc-thermal": 85},
            frequency_hertz={"cpu4": 1.8e9, "gpu": 3e8},
            utilization_ratio={"gpu": 0.37},
            throttled=True,
            throttle_reasons=("thermal (cpufreq-cpu4)",),
            governors={"cpu4": "powersave", "gpu": "simple_ondemand"},
            load_average=0.25,
            cpu_busy_seconds=2.0,
            uptime_seconds=100.5,
            memory_total_bytes=4096,
            memory_available_bytes=3072,
        ),
    ),
    "jetson": (
        JETSON,
        Telemetry(
            temperature_celsius={"CPU-therm": 45.5},
            temperature_limit_celsius={"CPU-therm": 104.5},
            power_watts={"VDD_IN": 7.5, "POM_5V_GPU": 0.04},
            frequency_hertz={"gpu": 1.3005e9},
            utilization_ratio={"gpu": 0.995},
        ),
    ),
    "server": (
        SERVER,
        Telemetry(
            temperature_celsius={"coretemp/Package id 0": 60, "x86_pkg_temp": 61, "x86_pkg_temp-2": 62},
            temperature_limit_celsius={"coretemp/Package id 0": 100},
            power_watts={"amdgpu/power1": 35},
            energy_joules={"package-0": 5, "dram": 1},
            energy_wrap_joules={"package-0": 9},
            governors={"cpu0": "powersave (balance_performance)"},
        ),
    ),
    "odroid": (
        under("sys/devices/platform/11800000.mali", utilization=0),
        Telemetry(utilization_ratio={"gpu": 0}),
    ),
    "jetson after jetson_clocks": (
        under("sys/devices/system/cpu/cpufreq/policy0", scaling_min_freq=1728000, scaling_max_freq=1728000)
        | under("sys/devices/system/cpu/cpufreq/policy4", scaling_min_freq=115200, scaling_max_freq=1728000)
        | under("sys/class/devfreq/17000000.gpu", min_freq=918000000, max_freq=918000000)
        | under("var/lib/nvpmodel", status="pmode:0002 fmode:quiet")
        | under("sys/class/hwmon/hwmon1", name="soctherm_oc", oc1_event_cnt=2, oc3_event_cnt=5)
        | under("sys/class/thermal/cooling_device0", type="gpu-balanced", cur_state=1),
        Telemetry(
            throttled=True,
            throttle_reasons=("thermal (gpu-balanced)",),
            fixed_clocks=("cpu0", "gpu"),
            power_mode="2",
            overcurrent_events=7,
        ),
    ),
    "pi without the firmware's file": (
        under("sys/class/hwmon/hwmon1", name="rpi_volt", in0_lcrit_alarm=1),
        Telemetry(throttled=True, throttle_reasons=("under-voltage",)),
    ),
    "pi": (PI, Telemetry({"cpu-thermal": 78}, {"cpu-thermal": 80}, throttled=False)),
}


@pytest.mark.parametrize("shell", [["dash"], ["busybox", "sh"]], ids=["dash", "busybox"])
@pytest.mark.parametrize("name", BOARDS)
def test_a_board_is_read_with_built_ins_alone(tmp_path, shell, name):
    files, expected = BOARDS[name]
    snapshot.save(files, tmp_path)
    done = subprocess.run(
        [need(shell[0], shell[0]), *shell[1:]],
        input=snapshot.poll_script(str(tmp_path)).encode(),
        env={"PATH": str(tmp_path / "no-programs")},
        capture_output=True,
        check=True,
    )
    assert read(snapshot.parse(done.stdout), Device("cpu") if name == "server" else GPU) == expected


@pytest.mark.parametrize(
    ("answer", "throttled", "hot"),
    [
        ("throttled=0x0", False, False),
        ("throttled=0xe0000", False, False),
        ("throttled=0x50005", True, False),
        ("throttled=0x20002", True, True),
        ("throttled=0x80008", True, True),
        ("VCHI initialization failed", None, False),
    ],
)
def test_a_pis_firmware(answer, throttled, hot):
    reading = read({"vcgencmd.txt": f"{answer}\n"}, GPU)
    assert (reading.throttled, too_hot(reading) is not None) == (throttled, hot)


def test_vcgencmd_counts_before_the_firmwares_cached_file():
    assert read(PI | {"vcgencmd.txt": "throttled=0x50005\n"}, GPU).throttled


def test_a_gpu_is_not_given_the_cpus_energy():
    assert read(SERVER, GPU).energy_joules == {}


def test_no_command_runs_between_the_readings_of_a_counter():
    before, after = snapshot.poll_script(opening=True), snapshot.poll_script()
    for counter in ("proc/stat", "energy_uj"):
        for command in ("nvidia-smi", "vcgencmd"):
            assert before.rindex(command) < before.index(counter)
            assert after.rindex(counter) < after.index(command)


def test_a_gpus_governor_is_no_condition_of_a_cpu():
    assert read(ROCKCHIP, Device("cpu")).governors == {"cpu4": "powersave"}


def test_a_broken_source_spoils_no_other(monkeypatch):
    monkeypatch.setattr(thermal, "read", lambda files, device: 1 / 0)
    assert read(ROCKCHIP, GPU).frequency_hertz == {"cpu4": 1.8e9, "gpu": 3e8}


EVERYTHING = SERVER | JETSON | PI | ROCKCHIP | {"nvidia-smi.csv": "", "vcgencmd.txt": ""}
JUNK = st.sampled_from(["", "nan", "inf", "1e999", "9" * 400, "-1", "²", "[N/A]", "\0"]) | st.text(max_size=8)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.dictionaries(st.sampled_from(sorted(EVERYTHING)), JUNK, min_size=8, max_size=20))
def test_any_junk_gives_finite_readings_without_the_safety_net(junk):
    for source in sources.SOURCES:
        for field in dataclasses.astuple(source.read(sources.Files(EVERYTHING | junk), GPU)):
            values = field.values() if isinstance(field, dict) else [field]
            assert all(math.isfinite(value) for value in values if isinstance(value, float))

"""Stored results and the farm's live state as Prometheus text. Nothing here touches a device."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from farm.core.errors import Status
from farm.core.lab.status import WAIT_BUCKETS, DeviceStatus, FarmStatus
from farm.core.runs.measurements import QUANTITIES, speed
from farm.core.wording import parameters_text
from farm.results.storage.counters import BUILD_BUCKETS, Counters, Latest
from farm.results.storage.documents import storable
from farm.results.storage.store import Store

if TYPE_CHECKING:
    from prometheus_client import Metric

Labels = dict[str, str]

# Each is a field of Telemetry, and the metric is named after it.
_SENSORS = {
    "temperature_celsius": "A temperature sensor's reading.",
    "temperature_limit_celsius": "Where a temperature sensor's hardware starts to throttle.",
    "power_watts": "A power sensor's reading.",
    "frequency_hertz": "A clock's current frequency.",
    "utilization_ratio": "How busy a processor is, from 0 to 1.",
}


@dataclass(frozen=True)
class _Collected:
    families: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return (family for family in self.families if family.samples)


def metrics_text(store: Store, status: FarmStatus | None = None) -> bytes:
    """With a status, only its devices appear. Without, the stored results of every device do."""
    from prometheus_client import generate_latest

    counters = store.counters()
    if status is None:
        devices = sorted({device for device, _ in counters.jobs})
    else:
        devices = [storable(device.name) for device in status.devices]
    present = set(devices)
    families = [
        *_benchmarks([series for series in counters.series if series.device in present]),
        *_totals(counters, devices),
    ]
    if status is not None:
        families += [*_devices(status.devices), *_telemetry(status.devices), *_farm(status)]
    return generate_latest(_Collected(families))


def _benchmarks(latest: Sequence[Latest]) -> Iterator[Metric]:
    series = [({"device": s.device, **dict(_names(s))}, s) for s in latest]
    for quantity in QUANTITIES:
        yield _family(
            f"farm_benchmark_{'latency_seconds' if quantity is speed.TIME else quantity.key}",
            f"{quantity.meaning} It is of the last good result, and absent after a wrong result.",
            ((labels, s.measurements.get(quantity.name)) for labels, s in series),
        )
    yield _family(
        "farm_benchmark_last_success_timestamp_seconds",
        "When the last good result was taken.",
        ((labels, s.succeeded_at) for labels, s in series),
    )
    yield _family(
        "farm_benchmark_failing",
        "Present while the latest job of a series is one that failed; for a day, if its run has no label.",
        ((labels, 1) for labels, s in series if s.failing),
    )
    yield _family(
        "farm_benchmark_mark",
        "Present for a latency that is emulated, cpu_opencl, unverified or cold_cache.",
        (({**labels, "mark": mark}, 1) for labels, s in series for mark in s.marks),
    )
    # Like devices share one build, so a label for the device would only repeat these many times over.
    slowest: dict[tuple[tuple[str, str], ...], float] = {}
    for s in latest:
        for stage, seconds in s.build_seconds.items():
            key = (*_names(s), ("stage", stage))
            slowest[key] = max(seconds, slowest.get(key, 0.0))
    yield _family(
        "farm_build_stage_seconds",
        "The time of one stage of a workload's latest build, for the target on which it took longest.",
        ((dict(key), took) for key, took in slowest.items()),
    )


def _names(series: Latest) -> list[tuple[str, str]]:
    parameters = [("parameters", storable(parameters_text(series.parameters)))] if series.parameters else []
    return [
        (name, getattr(series, name)) for name in ("workload", "variant", "engine", "compute")
    ] + parameters


def _totals(counters: Counters, devices: Sequence[str]) -> Iterator[Metric]:
    # With zeroes, or increase() would miss the first failure of each kind.
    keys = itertools.product(devices, [status.value for status in Status])
    yield _family(
        "farm_jobs",
        "Jobs that have ended, by how.",
        (
            ({"device": device, "status": status}, counters.jobs.get((device, status), 0))
            for device, status in keys
        ),
        "counter",
    )
    builds = {bound: counters.builds.get(bound, 0) for bound in BUILD_BUCKETS}
    yield _histogram(
        "farm_build_seconds", "Builds that were not found in the cache.", builds, counters.build_seconds
    )


def _devices(statuses: Sequence[DeviceStatus]) -> Iterator[Metric]:
    devices = [({"device": storable(device.name)}, device) for device in statuses]
    yield _family(
        "farm_device_up",
        "Whether the device's last health check passed.",
        ((labels, device.up) for labels, device in devices),
    )
    yield _family(
        "farm_device_info",
        "What the device is.",
        (({**labels, **_identity(device)}, 1) for labels, device in devices),
    )
    yield _family(
        "farm_device_state",
        "Present for the state that the device is in.",
        (({**labels, "state": device.state.value}, 1) for labels, device in devices),
    )
    yield _family(
        "farm_device_busy_seconds",
        "Time for which the device has been leased.",
        ((labels, device.busy_seconds) for labels, device in devices),
        "counter",
    )


def _identity(device: DeviceStatus) -> Labels:
    return {
        "backend": device.backend.value,
        "arch": device.facts.platform.arch if device.facts else "",
        "model": storable(device.facts.model) if device.facts else "",
        "pool": storable(device.pool or ""),
    }


def _telemetry(devices: Sequence[DeviceStatus]) -> Iterator[Metric]:
    # A device that is down still has its last readings, which are no longer true.
    polls = [
        (storable(device.name), device.telemetry) for device in devices if device.telemetry and device.up
    ]
    for field, text in _SENSORS.items():
        readings = (
            ({"device": name, "sensor": storable(sensor)}, value)
            for name, poll in polls
            for sensor, value in getattr(poll, field).items()
        )
        yield _family(f"farm_device_{field}", text, readings)
    yield _family(
        "farm_device_throttled",
        "Whether the device is slowing itself down. Absent if it cannot tell.",
        (({"device": name}, poll.throttled) for name, poll in polls),
    )


def _farm(status: FarmStatus) -> Iterator[Metric]:
    pending = Counter({key: 0 for device in status.devices for key in (device.name, device.pool) if key})
    pending.update(request.key for request in status.queue)
    yield _family(
        "farm_lease_requests_pending",
        "Requests that wait for a device, by the name or pool asked for.",
        (({"key": storable(key)}, count) for key, count in pending.items()),
    )
    yield _family(
        "farm_lease_longest_wait_seconds",
        "How long the oldest waiting request has waited.",
        [({}, max((request.waited_seconds for request in status.queue), default=0.0))],
    )
    waits = dict(zip((*WAIT_BUCKETS, math.inf), status.lease_wait_counts, strict=True))
    yield _histogram("farm_lease_wait_seconds", "Waits of granted leases.", waits, status.lease_wait_seconds)
    yield _family(
        "farm_inventory_valid",
        "Whether the latest edit of the inventory was applied.",
        [({}, status.inventory_error is None)],
    )
    yield _family(
        "farm_status_timestamp_seconds",
        "When the farm last reported its state.",
        [({}, status.taken_at)] if status.taken_at else [],
    )


def _family(
    name: str,
    text: str,
    samples: Iterable[tuple[Labels, float | None]],
    kind: Literal["gauge", "counter"] = "gauge",
) -> Metric:
    from prometheus_client import Metric

    family = Metric(name, text, kind)
    sample_name = f"{name}_total" if kind == "counter" else name
    for labels, value in samples:
        if value is not None:
            family.add_sample(sample_name, labels, value)
    return family


def _histogram(name: str, text: str, counts: Mapping[float, int], total: float) -> Metric:
    from prometheus_client.core import HistogramMetricFamily
    from prometheus_client.utils import floatToGoString

    bounds = map(floatToGoString, counts)
    buckets = list(zip(bounds, itertools.accumulate(counts.values()), strict=True))
    return HistogramMetricFamily(name, text, buckets=buckets, sum_value=total)

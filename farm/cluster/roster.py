"""Which actors look after which device."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from farm.cluster.host_actor import HostActor
from farm.cluster.remote import Remote
from farm.cluster.runner_actor import RunnerActor
from farm.cluster.tracker_actor import TrackerActor, TrackerReport
from farm.core.errors import Unreachable
from farm.core.lab.device import Device
from farm.core.lab.status import WAIT_BUCKETS, DeviceState, DeviceStatus, FarmStatus
from farm.engines.builder import BuilderSocket


@dataclass(frozen=True)
class Post:
    device: Device
    host: Remote[HostActor]


@dataclass(frozen=True)
class Roster:
    posts: Mapping[str, Post]
    builder: BuilderSocket
    trackers: Mapping[str, Remote[TrackerActor]]
    """By site; the controller's own is named ""."""
    token: str | None
    runners: Mapping[str, tuple[Remote[RunnerActor], ...]]
    """By site. More are added when more devices are in use."""

    @property
    def hosts(self) -> set[Remote[HostActor]]:
        return {post.host for post in self.posts.values()}


def farm_status(
    roster: Roster,
    heard: Iterable[DeviceStatus],
    trackers: Mapping[str, TrackerReport],
    unheard: DeviceState = DeviceState.DOWN,
) -> FarmStatus:
    known = {status.name: status for status in heard}
    reports = trackers.values()
    return FarmStatus(
        tuple(
            known.get(name) or DeviceStatus.of(post.device, unheard, str(silence(post.device)))
            for name, post in roster.posts.items()
        ),
        tuple(request for report in reports for request in report.queue),
        tuple(sum(report.wait_counts[index] for report in reports) for index in range(len(WAIT_BUCKETS) + 1)),
        sum(report.wait_seconds for report in reports),
        {site: report.address for site, report in trackers.items()},
        taken_at=time.time(),
    )


def silence(device: Device) -> Unreachable:
    if device.site:
        return Unreachable("site", f'no Ray node with the resource "site:{device.site}" answers')
    return Unreachable("farm", "the actor that looks after it is starting")

import subprocess
from unittest import mock

import pytest
import ray

from farm.cluster import start, watchdog
from farm.cluster.actor import Actor
from farm.cluster.remote import Remote, has_site
from farm.core.errors import FarmError, FarmStopped


def test_ray_is_not_started_if_it_cannot_be_kept_off_the_network(monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    with pytest.raises(FarmError, match="keep it off the network"), start.prepared(None):
        pass


def test_nothing_calls_a_ray_that_has_stopped_which_would_start_a_default_one(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    stand_in = mock.Mock()
    for name in ("kill", "cluster_resources"):
        monkeypatch.setattr(ray, name, stand_in)
    actor = Remote(stand_in)
    for call in (lambda: actor.tell(Actor.pid), lambda: actor.kill(False), lambda: has_site("shed")):
        with pytest.raises(FarmStopped):
            call()
    assert not stand_in.mock_calls


def test_the_watchdog_spares_a_process_that_has_only_the_id_of_ours(monkeypatch):
    real = watchdog.start_time
    with subprocess.Popen(["sleep", "60"]) as ours, subprocess.Popen(["sleep", "60"]) as stranger:
        monkeypatch.setattr(watchdog, "start_time", lambda pid: real(pid) - (pid == stranger.pid))
        with watchdog.ended_with_us([ours.pid, stranger.pid]) as watching:
            watching.stdin.close()  # As when this process is killed.
            watching.wait(30)
        stranger.terminate()
        assert (ours.wait(30), stranger.wait(30)) == (-9, -15)

import subprocess
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray._private import node, ray_constants

from farm.cluster import ray_patches, start, watchdog
from farm.cluster.actor import Actor
from farm.cluster.remote import Remote
from farm.core.errors import FarmError, FarmStopped


def test_a_patch_that_saves_time_is_skipped_when_its_name_is_gone(monkeypatch):
    monkeypatch.delattr(node.Node, "start_monitor")
    original = node.Node.start_log_monitor
    with ray_patches.without_unused_processes():
        assert node.Node.start_log_monitor is not original
    assert node.Node.start_log_monitor is original and not hasattr(node.Node, "start_monitor")


def test_ray_is_not_started_if_it_cannot_be_kept_off_the_network(monkeypatch):
    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    with pytest.raises(FarmError, match="cannot keep it off the network"), ray_patches.offline(True):
        pass


def test_nothing_calls_a_ray_that_has_stopped_which_would_start_a_default_one(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    stand_in = mock.Mock()
    for name in ("kill", "cluster_resources"):
        monkeypatch.setattr(ray, name, stand_in)
    actor = Remote(stand_in)
    for call in (lambda: actor.tell(Actor.pid), lambda: actor.kill(False), lambda: start.has_site("shed")):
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


def test_no_other_account_can_reach_rays_token_logs_or_sockets(shared_ray):
    token = Path(shared_ray.token_file)
    assert [path.stat().st_mode & 0o777 for path in (token, token.parent)] == [0o600, 0o700]
    assert token.parent in Path(ray.get_runtime_context().get_temp_dir()).parents

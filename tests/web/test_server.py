import json
import socket
import threading
import time
import urllib.error
import urllib.request

import pytest

import farm
from farm.core.errors import InputError
from farm.core.lab.device import THIS_MACHINE
from farm.core.system import folders
from farm.results import Store
from farm.web.server import serve_http
from tests.results import made
from tests.support.prometheus import check_metrics


def fetch(address, path, method="GET"):
    request = urllib.request.Request("http://{}:{}".format(*address) + path, method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@pytest.fixture
def address():
    with serve_http("127.0.0.1", 0, lambda: made.status(made.device())) as bound:
        yield bound


def test_a_run_stored_while_serving_appears_everywhere(address):
    assert "No runs yet" in fetch(address, "/")[1]
    with Store() as store:
        run_id = made.stored(store, made.result(0.25))
    assert f'href="runs/{run_id}"' in fetch(address, "/")[1]
    assert "250 ms" in fetch(address, f"/runs/{run_id}")[1]
    assert json.loads(fetch(address, "/api/runs/latest")[1])["run"] == run_id
    assert json.loads(fetch(address, "/api/devices")[1])["devices"][0]["state"] == "idle"
    metrics = fetch(address, "/metrics")[1]
    assert 'workload="mm"} 0.25' in metrics
    check_metrics(metrics.encode())


def test_it_is_read_only_and_an_unknown_run_is_not_found(address):
    for method in ("POST", "PUT", "DELETE"):
        assert fetch(address, "/api/devices", method)[0] == 405
    code, text = fetch(address, "/runs/nope")
    assert (code, 'no run "nope"' in text) == (404, True)


@pytest.mark.parametrize(("age", "code"), [(0, 200), (31, 503)])
def test_health_follows_the_age_of_the_status(age, code):
    with serve_http("127.0.0.1", 0, lambda: made.status(taken_at=time.time() - age)) as address:
        assert fetch(address, "/healthz")[0] == code
        assert ('id="stale"' in fetch(address, "/")[1]) == (code == 503)


def test_a_farm_that_is_still_starting_is_not_healthy_and_lists_its_devices():
    standing = farm.Standing(farm.Service(THIS_MACHINE))
    with serve_http("127.0.0.1", 0, standing.status) as address:
        assert fetch(address, "/healthz") == (503, "the farm is starting\n")
        assert [d["state"] for d in json.loads(fetch(address, "/api/devices")[1])["devices"]] == ["starting"]
        assert 'id="stale"' not in fetch(address, "/")[1]
        assert "\nfarm_status_timestamp_seconds" not in fetch(address, "/metrics")[1]


def test_a_damaged_store_fails_the_scrape_but_not_the_device_page(address):
    (folders.home() / "results.db").write_text("not a database " * 100)
    code, text = fetch(address, "/metrics")
    assert (code, "results.db" in text) == (500, True)
    code, text = fetch(address, "/")
    assert (code, "results.db" in text, "Cortex-A76" in text) == (200, True, True)


def test_a_taken_port_is_the_users_to_fix(address):
    with (
        pytest.raises(InputError, match=f":{address[1]}: the port is taken"),
        serve_http(*address, made.status),
    ):
        pass


def test_a_silent_client_delays_nobody_and_stopping_leaves_nothing_behind():
    threads = set(threading.enumerate())
    with socket.socket() as silent:
        with serve_http("127.0.0.1", 0, made.status) as address:
            silent.connect(address)
            silent.sendall(b"GET / HT")
            assert fetch(address, "/metrics")[0] == 200
        assert set(threading.enumerate()) <= threads
        with serve_http(*address, made.status) as again:
            assert fetch(again, "/healthz") == (200, "ok\n")


def status_under(address, host):
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(f"GET /api/devices HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        return int(connection.recv(4096).split()[1])


def test_it_answers_only_under_its_own_names(address):
    for host in ("localhost", "LOCALHOST.:9890", "127.0.0.1:1", "[::1]:9890"):
        assert status_under(address, host) == 200, host
    for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example:9890", "[", ""):
        assert status_under(address, host) in (400, 403), host


def test_a_reverse_proxy_names_its_host():
    with serve_http("127.0.0.1", 0, made.status, ["Farm.example:443"]) as address:
        assert [status_under(address, h) for h in ("farm.example", "a.farm.example")] == [200, 403]
    with pytest.raises(InputError, match="one host's name"), serve_http("127.0.0.1", 0, dict, ["https://a"]):
        pass

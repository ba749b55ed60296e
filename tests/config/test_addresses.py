import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.config.addresses import parse_ssh
from farm.core.lab.device import Ssh


@pytest.mark.parametrize(
    ("text", "login"),
    [
        (" my_alias ", Ssh("my_alias")),
        ("ssh://me@host:2222/", Ssh("host", 2222, "me")),
        ("me@corp.example@host", Ssh("host", None, "me@corp.example")),
        ("me@fe80::1%eth0", Ssh("fe80::1%eth0", None, "me")),
        ("[::1]", Ssh("::1")),
    ],
)
def test_logins(text, login):
    assert parse_ssh(text) == login


@pytest.mark.parametrize(
    "text",
    ["", "me@", "@host", "host:", "host:0", "host:ssh", "-oProxyCommand=x", "host -p 22", "a:b:c", "$(x)"],
)
def test_what_is_no_login_is_quoted_back(refusal, text):
    assert f'"{text.removeprefix("me@")}"' in refusal(parse_ssh, text)


def test_a_password_is_refused_and_not_repeated(refusal):
    assert "secret" not in refusal(parse_ssh, "me:secret@host")


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.ip_addresses(), st.integers(1, 65535))
def test_any_address_and_port(address, port):
    host = f"[{address}]" if address.version == 6 else address
    assert parse_ssh(f"me@{host}:{port}") == Ssh(str(address), port, "me")

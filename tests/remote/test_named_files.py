import pytest

from farm.remote.named_files import named_in


@pytest.mark.parametrize(
    ("line", "sent", "returned"),
    [
        ("copy --timeout=60 pi:log here", [], ["here"]),
        ("copy :log -d pi --max-wait 5 here", [], ["here"]),
        ("copy -d pi[1:4] here :", ["here"], []),
        ("copy -dpi[1:4] -- here :", ["here"], []),
        ("copy -d pi -- -o :", ["-o"], []),
        ("copy here pi: --address 127.0.0.1:1", ["here"], []),
    ],
)
def test_copy_sends_its_source_and_returns_its_destination(tmp_path, monkeypatch, line, sent, returned):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").touch()
    named = named_in(line.split())
    assert ([file.name for file in named.inputs], [file.name for file in named.outputs]) == (sent, returned)

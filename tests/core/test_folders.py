import os

import pytest

from farm.core.errors import InputError
from farm.core.system import folders

each_folder = pytest.mark.parametrize(
    ("variable", "folder"), [("FARM_HOME", folders.home), ("FARM_CACHE", folders.cache)]
)


@each_folder
@pytest.mark.parametrize("mode", [None, 0o755, 0o770, 0o777])
def test_new_and_existing_folders_are_closed_to_other_accounts(variable, folder, mode, tmp_path, monkeypatch):
    path = tmp_path / "deep" / "folder"
    if mode:
        path.mkdir(parents=True)
        path.chmod(mode)
    monkeypatch.setenv(variable, str(path))
    assert folder().stat().st_mode & 0o7777 == 0o700


@each_folder
def test_a_folder_that_everyone_shares_is_refused_and_left_as_it_is(variable, folder, tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv(variable, str(tmp_path))
    with pytest.raises(InputError, match=f"Set {variable} to a folder of your own"):
        folder()
    assert tmp_path.stat().st_mode & 0o7777 == 0o1777


def test_another_accounts_open_folder_is_refused(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("FARM_HOME", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(InputError, match="every account can read"):
        folders.home()

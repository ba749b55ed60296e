import contextlib

import pytest

from farm.core.system import locks


def test_whoever_waited_for_a_lock_that_went_with_its_file_excludes_a_newcomer(tmp_path):
    path = tmp_path / "lock"
    with contextlib.ExitStack() as first:
        first.enter_context(locks.locked(path, remove=True))
        with locks.locked(path, lambda _: first.close(), remove=True):
            assert locks.is_locked(path)
            with pytest.raises(locks.LockHeld), locks.locked(path, locks.give_up_after(0), remove=True):
                pass
            assert path.exists()
    assert not path.exists()

"""Cases on which a copy is compared with the real `cp`."""

import os
import subprocess

_FILES = """
    umask 022
    mkdir -p d/in/empty out; echo new >f; echo a >d/a; echo b >'d/in/b c'; echo h >d/.hidden; echo s >d/..s
    chmod 750 f; chmod 600 d/a; chmod 700 d/in; echo earlier >real; chmod 640 real
"""

CASES = {
    "new file": ("", "f", "g"),
    "wide modes": ("chmod 4777 f; mv f d; chmod 777 d", "d", "e"),
    "private file": ("echo x >out/f; chmod 600 out/f; [ $(id -u) != 0 ] || chown 65534:7 out/f", "f", "out"),
    "link at the destination": ("ln -s ../real out/f", "f", "out"),
    "link as the destination": ("ln -s real g", "f", "g"),
    "dangling destination": ("ln -s nowhere g", "f", "g"),
    "link to a folder": ("ln -s out l", "d", "l"),
    "content into a link": ("ln -s out l", "d/.", "l"),
    "link as the source": ("ln -s f l", "l", "out"),
    "linked folder as the source": ("ln -s d l", "l", "out"),
    "content": ("chmod 711 out", "d/.", "out"),
    "content under a new name": ("", "d/./", "e"),
    "parent": ("", "d/in/..", "out"),
    "trailing slash": ("", "d/", "out"),
    "inner links": (
        "ln -s . d/self; ln -s no d/no; ln -s /etc d/abs; ln -s ../f d/up; ln d/a d/hard",
        "d",
        "e",
    ),
    "merge": (
        "mkdir -p out/d/in; echo x >out/d/keep; ln -s ../../real out/d/a; echo x >'out/d/in/b c'; "
        "chmod 600 out/d/in/b*; ln -s a d/l; ln -s in out/d/l; ln -s a d/m; echo x >out/d/m; ln -s . d/self",
        "d",
        "out",
    ),
    "read-only folder": ("chmod 555 d/in d", "d", "out"),
    "file onto a folder": ("mkdir out/f", "f", "out"),
    "folder onto a file": ("", "d", "f"),
    "folder onto a link": ("mkdir out/d other; ln -s ../../other out/d/in", "d", "out"),
    "link onto a folder": ("ln -s a d/l; mkdir -p out/d/l", "d", "out"),
    "missing parent": ("", "f", "no/such"),
    "odd names": (
        "mkdir out/d; for n in -n '*' 'a\nb' '$(x)' \"$(printf 'caf\\351')\" $(printf %0250d 1); "
        'do echo x >"d/$n"; echo y >"out/d/$n"; done',
        "d",
        "out",
    ),
}


def compare_with_cp(folder, case, copy):
    """`copy(source, destination)` takes absolute paths, and returns whether it succeeded."""
    setup, source, destination = CASES[case]
    theirs, ours = folder / "cp", folder / "farm"
    for each in (theirs, ours):
        each.mkdir(parents=True)
        subprocess.run(["sh", "-ec", _FILES + setup], cwd=each, check=True)
    succeeded = subprocess.run(["cp", "-RH", source, destination], cwd=theirs).returncode == 0
    assert copy(f"{ours}/{source}", f"{ours}/{destination}") == succeeded
    assert _tree(ours) == _tree(theirs)


def _tree(top):
    def described(path):
        found = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()  # noqa: PTH115
        return oct(found.st_mode), found.st_uid, found.st_gid, path.is_file() and found.st_nlink, content

    paths = (top / parent / name for parent, folders, files in os.walk(top) for name in folders + files)
    return {str(path.relative_to(top)): described(path) for path in paths}

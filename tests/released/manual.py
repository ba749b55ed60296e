"""Which Python names a release's manual shows. Only those are promised."""

import re

_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)


def code_of(checkout):
    """Return all that the README and the manual set as code."""
    pages = [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]
    return "\n".join(found for page in pages for found in _CODE.findall(page.read_text()))


def shows(code, path):
    """A function counts if it is called or named in full, since many are also words of the commands."""
    name = path.rpartition(".")[2]
    patterns = [rf"\b{name}\b" if name[0].isupper() else rf"\b{name}\(", rf"{re.escape(path)}\b"]
    return any(re.search(pattern, code) for pattern in patterns)


def shown_part(names, code):
    """Keep, of `surface.python_names`, the names and members that the manual shows."""
    words = set(re.findall(r"\w+", code)) | {"return"}
    kept = {}
    for path, described in names.items():
        name, *steps = path.split("/")
        if shows(code, name) and words.issuperset(steps[::2]):
            # The manual sends the reader to the source of `Result` for its fields.
            whole = "build_cached" in described.get("members", ())
            members = {m: v for m, v in described.get("members", {}).items() if whole or m in words}
            if whole:  # Programs read results, and do not make them.
                described = {"members": members}
            kept[path] = described | ({"members": members} if "members" in described else {})
    return kept

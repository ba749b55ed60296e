"""The likely cause of a YAML syntax error. The parser reports where it gave up, often a line later."""

from __future__ import annotations

import re

import yaml

from farm.config import limits

_WORD_WITHOUT_COLON = re.compile(r"\s*(- +)?[\w.\[\]-]+(\s+[^:#]*|\s+\S*:\S+\s*)?(#.*)?")
_COLON_WITHOUT_SPACE = re.compile(r"\s*(- +)?[\w.-]+:[^\s:]")
_EQUALS = re.compile(r"\s*(- +)?[\w.-]+\s*=")
_RANGE = re.compile(r"\S\[\d+:\d+\]|@\[|: +\[[0-9a-fA-F]*:[0-9a-fA-F:]+\]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_SPECIAL_SPACE = re.compile(r"^ *(?:- *|[\w.-]+:)?[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)
_STRAY_LINES = {
    "<<<<<<<": "an unresolved merge conflict",
    "```": "a Markdown fence; remove this line and the closing one",
    "//": 'a comment starts with "#" in YAML, and JSON has none',
    "/*": 'a comment starts with "#" in YAML, and JSON has none',
}


def special_space(text: str) -> tuple[int, str] | None:
    """Text pasted from a web page can parse, but to another tree than the one that it shows."""
    found = _SPECIAL_SPACE.search(text)
    if found is None:
        return None
    line = text.count("\n", 0, found.start()) + 1
    return line, "a no-break or other special space; retype this line with plain spaces"


def explain(error: yaml.YAMLError, text: str) -> tuple[int, str]:
    """The line to look at, and what to do there."""
    lines = re.split(r"\r\n|\r|\n", text)
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return _control_character(lines) or (1, f"not valid YAML: {error}")

    problem = error.problem or ""
    at = min(error.problem_mark.line, len(lines) - 1)
    opened = min(error.context_mark.line, at) if error.context_mark else at
    context = error.context or ""
    indent = lines[at][: len(lines[at]) - len(lines[at].lstrip())]

    if "nesting" in problem:
        return at + 1, f"nested deeper than the limit of {limits.NESTING} levels"
    if "quoted scalar" in context:
        if "escape" in problem or "hex" in problem:
            return at + 1, "a backslash starts an escape between double quotes; use single quotes"
        return opened + 1, "this quote is never closed"
    if "\t" in indent and "flow" not in context:
        return at + 1, "a tab indents this line; YAML allows only spaces"
    for number, line in enumerate(lines[: at + 1], 1):
        for start, stray in _STRAY_LINES.items():
            if line.lstrip().startswith(start):
                return number, stray
    if _RANGE.search(lines[at]) and "expected" in problem and ":'" not in problem:
        return at + 1, "YAML reads these square brackets as a list; put quotes around the value"
    if "flow" in context:
        return opened + 1, f"a bracket opened here is not closed, or a comma is missing by line {at + 1}"
    if "expected ':'" in problem:
        return opened + 1, _missing_colon(lines[opened]) or 'a colon is missing; write "key: value"'
    if "mapping values are not allowed" in problem or "expected" in problem:
        for number in (_line_before(lines, at), at):
            if cause := _missing_colon(lines[number]):
                return number + 1, cause
        if "mapping values" in problem:
            return (
                at + 1,
                'unexpected ":"; line this key up with its neighbours, or quote a value that holds ": "',
            )
        return at + 1, "this line does not fit here; check its indentation and quotes"
    if "cannot start any token" in problem:
        return at + 1, "a value that starts with @, % or ` needs quotes, and a tab must be a space"
    return at + 1, f"not valid YAML: {problem}"


def _missing_colon(line: str) -> str | None:
    if ": " in line.split("#")[0] + " " and not _EQUALS.match(line):
        return None
    if _EQUALS.match(line):
        return f'YAML has "key: value", not "{line.strip()}"'
    if _COLON_WITHOUT_SPACE.match(line):
        return f'a space is missing after the colon in "{line.strip()}"'
    if _WORD_WITHOUT_COLON.fullmatch(line) and not line.lstrip().startswith("-"):
        return f'a colon is missing after "{line.split()[0]}"'
    return None


def _line_before(lines: list[str], at: int) -> int:
    earlier = (n for n in range(at - 1, -1, -1) if lines[n].strip() and not lines[n].lstrip().startswith("#"))
    return next(earlier, at)


def _control_character(lines: list[str]) -> tuple[int, str] | None:
    for number, line in enumerate(lines, 1):
        if found := _CONTROL.search(line):
            return (
                number,
                f"control character U+{ord(found[0]):04X}; remove it, or save the file as UTF-8",
            )
    return None

"""The sizes that a model's inputs are given: numbers, and ranges that one artifact serves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

MAX_SIZE = 2**31 - 1


class Point(StrEnum):
    """The places in a range at which a run times it."""

    LEAST = "least"
    BETWEEN = "between"
    MOST = "most"


@dataclass(frozen=True)
class SizeRange:
    """A range holds every size from `least` to `most`, with both."""

    least: int
    most: int

    def __str__(self) -> str:
        return f"{self.least}..{self.most}"

    def at(self, point: Point) -> int:
        """The size between is the roundest in the middle half, since many models take only round ones."""
        if point != Point.BETWEEN:
            return self.least if point == Point.LEAST else self.most
        quarter = -((self.least - self.most) // 4)
        low, high = self.least + quarter, self.most - quarter
        if low >= high:
            return low
        dropped = ((low - 1) ^ high).bit_length() - 1
        return high >> dropped << dropped


Size = int | SizeRange
Shapes = Mapping[str, Size | tuple[Size, ...]]


def parse_size(text: str) -> Size:
    """Read `128` or `8..256`, or raise a ValueError that says what is wrong."""
    if not (found := re.fullmatch(r"([0-9]{1,10})(?:\s*\.\.\s*([0-9]{1,10}))?", text.strip())):
        raise ValueError("expected a size, a range such as 8..256, or a whole shape such as 1x3x224x224")
    least, most = int(found[1]), int(found[2] or found[1])
    if least > most:
        raise ValueError(f"the range {least}..{most} runs backwards; write {most}..{least}")
    if most > MAX_SIZE:
        raise ValueError(f"a size can be {MAX_SIZE} at the most")
    return least if least == most else SizeRange(least, most)


def shapes_at(shapes: Shapes, point: Point) -> dict[str, int | tuple[int, ...]]:
    """Return the shapes with each range's size at that point."""

    def fixed(size: Size) -> int:
        return size.at(point) if isinstance(size, SizeRange) else size

    return {
        name: tuple(map(fixed, given)) if isinstance(given, tuple | list) else fixed(given)
        for name, given in shapes.items()
    }


def with_ranges(shapes: Shapes) -> Shapes:
    """Return those of the shapes that hold a range."""
    least, most = shapes_at(shapes, Point.LEAST), shapes_at(shapes, Point.MOST)
    return {name: given for name, given in shapes.items() if least[name] != most[name]}

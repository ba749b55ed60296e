"""A workload's ranking."""

from __future__ import annotations

from farm.core.runs.result import Result
from farm.core.runs.workload import Compute
from farm.core.wording import (
    ABSENT,
    duration,
    with_parameters,
)
from farm.results.analysis.ranking import COSINE_DIGITS, Choice, Ranking
from farm.results.layout.runs import (
    Table,
    median_time,
    memory,
)


def ranking_headline(ranking: Ranking) -> str:
    return f"{with_parameters(ranking.workload, ranking.parameters)}, fastest first"


def ranking_table(ranking: Ranking) -> Table:
    places = {choice.result.job: place for place, choice in enumerate(ranking.choices, 1)}
    rows = [
        (
            str(places[choice.result.job]),
            *_choice_cells(choice),
            f"#{places[choice.beaten_by.job]}" if choice.beaten_by else "",
        )
        for choice in ranking.choices
    ]
    return Table(
        ("#", "device", "variant", "time", "95% interval", "memory", "load", "accuracy", "beaten by"), rows
    )


def _choice_cells(choice: Choice) -> tuple[str, ...]:
    result, interval = choice.result, choice.timing.interval_seconds
    return (
        result.device,
        result.variant,
        median_time(result),
        " to ".join(map(duration, interval)) if interval else ABSENT,
        memory(result),
        duration(result.load_seconds),
        _accuracy(result) + (", below its limit" if result.error else ""),
    )


def _accuracy(result: Result) -> str:
    if not result.verified:
        return "unverified"
    if result.accuracy is None or result.accuracy.cosine is None:
        return "verified" if result.compute == Compute.FLOAT32 else "not measured"
    top1 = result.accuracy.top1_agreement
    differs = f", top-1 {top1:.0%}" if top1 is not None and top1 < 1 else ""
    return f"cosine {result.accuracy.cosine:.{COSINE_DIGITS}f}{differs}"

"""A run as JUnit XML, which CI services show as tests: one for each job."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from farm.core.errors import Status
from farm.core.result import Result, Run
from farm.results import layout
from farm.results.comparison import Comparison, Pair
from farm.results.gate import GateOutcome, judge_pair
from farm.results.store import Store
from farm.results.wording import counted, duration, printable, with_parameters

_TAGS = {GateOutcome.FAILED: "failure", GateOutcome.UNDECIDED: "skipped"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_report(_store: Store, run: Run, comparison: Comparison | None = None) -> str:
    # Variants are meant to differ, so being slower than a baseline among them is no failure.
    pairs = {p.second.job: p for p in comparison.pairs} if comparison and comparison.baseline is None else {}
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(f"farm {run.label or run.id}"))
    for result in run.results:
        if not result.is_kept or (result.status is not Status.OK and result.same_as is None):
            suite.append(_case(result, pairs.get(result.job), run.regression_percent or 0.0))
    if missing := run.jobs - len(run.results):
        case = SubElement(suite, "testcase", classname="farm", name="the run is complete")
        SubElement(case, "error", message=f"there is no result for {counted(missing, 'job')}")
    for element in (root, suite):
        element.attrib |= {name: str(len(suite.findall(f".//{tag}"))) for name, tag in _COUNTS.items()}
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _case(result: Result, pair: Pair | None, percent: float) -> Element:
    name = with_parameters(f"{result.workload} ({result.schedule})", result.parameters)
    seconds = sum(process.device_seconds for process in result.processes)
    case = Element(
        "testcase", classname=printable(result.device), name=printable(name), time=f"{seconds:.3f}"
    )
    if result.status is not Status.OK:
        SubElement(case, "failure", type=result.status.value, message=printable(layout.failure(result)))
        return case
    if pair:
        outcome, reason = judge_pair(pair, percent)
        if outcome in _TAGS:
            SubElement(case, _TAGS[outcome], message=printable(reason))
    change = f", {pair.ratio - 1:+.1%}: {layout.verdict_name(pair)}" if pair else ""
    SubElement(case, "system-out").text = f"{duration(result.median_seconds)}{change}"
    return case

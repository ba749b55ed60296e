import csv
import re

import pytest
from markdown_it import MarkdownIt

from farm.core import wording
from farm.core.errors import InputError, Status
from farm.results import Store, compare, compare_variants, write_report
from tests.results import made


@pytest.fixture
def store():
    with Store() as opened:
        for threads in (2, 4):
            made.stored(
                opened,
                made.result(2.0, variant="naive", threads=threads, emulated=True),
                made.result(0.5, job=1, threads=threads, emulated=True, warnings=("too warm",)),
                made.failure(Status.CRASHED, 2, device=made.AWKWARD, error="-SIGSEGV\nin _kernel_"),
                label=" @SUM(1)",
            )
        yield opened


def written(store, path, comparison=None):
    write_report(path, store, store.run("latest"), comparison)
    return path.read_text()


def test_csv_has_raw_numbers_and_no_formula(store, tmp_path):
    text = written(store, tmp_path / "r.CSV", compare_variants(store.run("latest"), "naive"))
    naive, default, crashed = csv.DictReader(text.splitlines())
    assert (naive["median_seconds"], naive["marks"], naive["ratio"]) == ("2.0", "emulated", "")
    assert (float(default["ratio"]), default["verdict"]) == (pytest.approx(0.25), "faster")
    assert crashed["device"] == "'" + wording.printable(made.AWKWARD)
    assert (crashed["label"], crashed["error"]) == ("' @SUM(1)", "'-SIGSEGV\\nin _kernel_")
    assert crashed["median_seconds"] == ""


def test_markdown_renders_names_as_text(store, tmp_path):
    parsed = MarkdownIt().enable("table").parse(written(store, tmp_path / "r.md"))
    inline = [token.children for token in parsed if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in inline]
    assert wording.printable(made.AWKWARD) in texts
    assert {"500 ms (emulated)", "faster", "Failures", "Conditions", "pi / mm / TVM: too warm"} <= set(texts)
    assert "For every job: threads: 2 -> 4" in texts


def test_html_is_self_contained_and_has_every_chart(store, tmp_path):
    page = written(store, tmp_path / "r.html")
    assert not re.search(r"<script|src=|url\(|@import|\x1b|<b id", page)
    assert {link[0] for link in re.findall(r'href="(?!data:)([^"]+)"', page)} == {"#"}
    charts = re.findall(r'<svg class="(\w+)-chart', page)
    assert [charts.count(kind) for kind in ("samples", "history", "ratio")] == [2, 2, 3]
    assert page.count('class="change"') == 2
    assert "-SIGSEGV\nin _kernel_" in page


def test_the_report_of_an_old_run_tells_nothing_later(store, tmp_path):
    write_report(tmp_path / "r.html", store, store.run("latest~1"))
    assert store.resolve("latest") not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("name", ["r.html", "r.md", "r.csv"])
@pytest.mark.parametrize("results", [(), (made.result(processes=made.processes([0.0])),)])
def test_runs_with_next_to_nothing_in_them(store, tmp_path, name, results):
    run_id = made.stored(store, *results)
    assert (run_id if results or name != "r.csv" else "run,label") in written(store, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"), [("r.pdf", r"\.html, \.md or \.csv"), ("no/r.md", "No such file")]
)
def test_a_bad_destination(store, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        written(store, tmp_path / name)


def test_markdown_fits_a_comment_and_keeps_the_slowest_job(store, tmp_path):
    before, after = (
        made.run(*(made.result(1 + slope * job, job, f"board-{job}") for job in range(600)))
        for slope in (0, 1)
    )
    for count in (200, 600):  # Cut inside the folded details, and before them.
        comparison = compare(before, later := made.run(*after.results[:count]))
        write_report(tmp_path / "r.md", store, later, comparison)
        text = (tmp_path / "r.md").read_text()
        assert 60_000 < len(text) <= 65_536 and f"board-{count - 1} " in text
        assert text.count("<details>") == text.count("</details>") and text.endswith("have it all.\n")

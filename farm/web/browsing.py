"""The pages that look through the store: its runs, its series over time, and two runs compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiohttp import web

from farm.core.errors import InputError
from farm.results import Store
from farm.results.analysis.comparison import earlier_run
from farm.results.analysis.paging import compare_page
from farm.results.report.json_forms import json_text, runs_json
from farm.results.report.page import templates
from farm.results.storage.store import RunSummary
from farm.web.listing import BadQuery, Listing

RUNS_A_PAGE = 50
JOBS_A_PAGE = 50
SERIES_A_PAGE = 10
POINTS_A_SERIES = 150


def runs(store: Store, request: web.Request) -> web.Response:
    listing = Listing.of(request.query)
    try:
        found, more = _runs(store, listing)
    except BadQuery as error:
        return _page("runs.html", status=400, listing=listing, error=str(error))
    return _page("runs.html", listing=listing, runs=found, more=more)


def runs_document(store: Store, request: web.Request) -> web.Response:
    listing = Listing.of(request.query)
    found, more = _runs(store, listing)
    following = f"runs{listing.link(listing.page + 1)}" if more else None
    return web.json_response(runs_json(found) | {"next": following}, dumps=json_text)


def history(store: Store, request: web.Request) -> web.Response:
    listing = Listing.of(request.query)
    try:
        only = listing.only()
    except BadQuery as error:
        return _page("history.html", status=400, listing=listing, error=str(error))
    found = store.histories(only, POINTS_A_SERIES, SERIES_A_PAGE + 1, (listing.page - 1) * SERIES_A_PAGE)
    shown, more = found[:SERIES_A_PAGE], len(found) > SERIES_A_PAGE
    return _page("history.html", listing=listing, found=shown, more=more, most_points=POINTS_A_SERIES)


def choose_runs(store: Store, request: web.Request) -> web.Response:
    """Lead from two named or ticked runs to their comparison, or else ask for two."""
    first, second = (request.query.get(name, "").strip() for name in ("first", "second"))
    ticked: Sequence[str] = request.query.getall("run", [])[::-1]  # The list has the newest first.
    if ticked:
        first, second = [*ticked, ""][:2]
    form: dict[str, Any] = {"first": first, "second": second, "comparison": None}
    if ticked[2:] or bool(first) != bool(second):
        return _page("compare.html", status=400, error="Choose exactly two runs.", **form)
    if not first:
        return _page("compare.html", **form)
    try:
        later = store.run(second, jobs=())
        address = f"compare/{earlier_run(store, first, later, jobs=()).id}/{later.id}"
    except InputError as error:
        return _page("compare.html", status=404, error=str(error), **form)
    return web.Response(status=303, headers={"Location": address})


def comparison(store: Store, request: web.Request) -> web.Response:
    names: dict[str, Any] = dict(request.match_info)
    if (listing := Listing.of(request.query)).page < 1:
        return _page(
            "compare.html", "../../", 400, "page takes a whole number from 1", comparison=None, **names
        )
    skip = (listing.page - 1) * JOBS_A_PAGE
    try:
        later = store.run(names["second"], jobs=())
        earlier = earlier_run(store, names["first"], later, jobs=())
        found = compare_page(store, earlier.id, later.id, JOBS_A_PAGE, skip)
    except InputError as error:
        return _page("compare.html", "../../", 404, str(error), comparison=None, **names)
    names |= {"listing": listing, "jobs": found.jobs, "size": JOBS_A_PAGE, "runs": (earlier, later)}
    return _page("compare.html", "../../", comparison=found.comparison, **names)


def _runs(store: Store, listing: Listing) -> tuple[list[RunSummary], bool]:
    """Return the page's runs, and whether there are older ones."""
    found = store.runs(RUNS_A_PAGE + 1, listing.only(), (listing.page - 1) * RUNS_A_PAGE)
    return found[:RUNS_A_PAGE], len(found) > RUNS_A_PAGE


def _page(name: str, root: str = "./", status: int = 200, error: str = "", **values: object) -> web.Response:
    text = templates("farm.web").get_template(name).render(root=root, error=error, **values)
    return web.Response(status=status, text=text, content_type="text/html")

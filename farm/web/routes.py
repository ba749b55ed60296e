"""What each address answers. None changes anything, and none touches a device."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from farm.core import wording
from farm.core.errors import FarmError, InputError
from farm.core.lab.status import FarmStatus
from farm.core.system.network import host_name, is_loopback
from farm.results import Store
from farm.results.report.json_forms import json_text, run_json, status_json
from farm.results.report.metrics import metrics_text
from farm.results.report.page import html_report, templates
from farm.web import browsing
from farm.web.listing import BadQuery
from farm.web.overview import STALE_SECONDS, overview

Answer = TypeVar("Answer")

_STATUS = web.AppKey[Callable[[], FarmStatus]]("status")
_HOSTS = web.AppKey[Collection[str] | None]("hosts")
_REPORTING = web.AppKey("reporting", asyncio.Lock)
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:"
    ),
}


def application(status: Callable[[], FarmStatus], hosts: Collection[str] | None = ()) -> web.Application:
    """It answers under the names in `hosts` and under its own address. With None, it answers under any."""
    app = web.Application(middlewares=[_known_host, _guarded])
    app[_HOSTS] = hosts
    app[_STATUS] = status
    app[_REPORTING] = asyncio.Lock()
    app.router.add_get("/", _overview)
    app.router.add_get("/refresh.js", _script)
    app.router.add_get("/metrics", _metrics)
    app.router.add_get("/healthz", _health)
    app.router.add_get("/api/devices", _devices)
    for path, answer in {
        "/runs": browsing.runs,
        "/runs/{run}": _report,
        "/history": browsing.history,
        "/compare": browsing.choose_runs,
        "/compare/{first}/{second}": browsing.comparison,
        "/api/runs": browsing.runs_document,
        "/api/runs/{run}": _run,
    }.items():
        app.router.add_get(path, functools.partial(_reporting, answer))
    return app


@web.middleware
async def _known_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A web page can point its own name at this machine, and its browser then lets it read the answers."""
    hosts, own = request.app[_HOSTS], request.get_extra_info("sockname", [""])[0]
    asked = host_name(request.headers["Host"]) if "Host" in request.headers else own
    if hosts is not None and asked not in (*hosts, own) and not is_loopback(asked):
        raise web.HTTPForbidden(
            text="the farm does not answer under this name; see farm serve --allow-host\n"
        )
    return await handler(request)


@web.middleware
async def _guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except (FarmError, BadQuery) as error:
        code = 400 if isinstance(error, BadQuery) else 404 if isinstance(error, InputError) else 500
        response = web.Response(status=code, text=wording.printable(str(error)) + "\n")
    response.headers.update(_HEADERS)
    return response


async def _overview(request: web.Request) -> web.Response:
    return web.Response(text=await asyncio.to_thread(overview, _status(request)), content_type="text/html")


async def _script(_request: web.Request) -> web.Response:
    script = templates("farm.web").get_template("refresh.js").render()
    return web.Response(text=script, content_type="text/javascript")


async def _metrics(request: web.Request) -> web.Response:
    body = await _from_store(lambda store: metrics_text(store, _status(request)))
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _health(request: web.Request) -> web.Response:
    taken_at = _status(request).taken_at
    if not taken_at:
        return web.Response(status=503, text="the farm is starting\n")
    if time.time() - taken_at > STALE_SECONDS:
        return web.Response(status=503, text=f"the farm has not reported its state for {STALE_SECONDS} s\n")
    return web.Response(text="ok\n")


async def _devices(request: web.Request) -> web.Response:
    return web.json_response(status_json(_status(request)), dumps=json_text)


async def _reporting(
    answer: Callable[[Store, web.Request], web.Response], request: web.Request
) -> web.Response:
    # One at a time, so that a crawler cannot take every thread and leave a scrape waiting.
    async with request.app[_REPORTING]:
        return await _from_store(lambda store: answer(store, request))


def _run(store: Store, request: web.Request) -> web.Response:
    return web.json_response(run_json(store.run(request.match_info["run"])), dumps=json_text)


def _report(store: Store, request: web.Request) -> web.Response:
    page = html_report(store, store.run(request.match_info["run"]), root="../")
    return web.Response(text=page, content_type="text/html")


def _status(request: web.Request) -> FarmStatus:
    return request.app[_STATUS]()


async def _from_store(read: Callable[[Store], Answer]) -> Answer:
    def opened() -> Answer:
        with Store() as store:
            return read(store)

    return await asyncio.to_thread(opened)

"""The commands that stay up: the standing farm, and a Ray node for it."""

import functools
import logging
import os
import signal
import threading
from typing import Annotated

import typer

import farm
from farm import config
from farm.cli import options
from farm.core.errors import InputError
from farm.core.system.network import format_address, is_loopback, parse_address

log = logging.getLogger("farm")


def serve(
    inventory: options.InventoryFile = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="For the pages and /metrics.")
    ] = "127.0.0.1:9890",
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option("--allow-host", metavar="NAME", help="A name of the pages, such as a reverse proxy's."),
    ] = None,
    tracker: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="For TVM clients. Other accounts need FARM_TOKEN.")
    ] = "127.0.0.1:9190",
    site_trackers: Annotated[
        list[str] | None,
        typer.Option("--site-tracker", metavar="SITE=HOST:PORT", help="The same, on a site's own node."),
    ] = None,
    workloads: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="WORKLOAD", help="Run this on every device, again and again."),
    ] = None,
    every: Annotated[float, options.duration("The interval of --run, as in 90s, 15m or 2h.")] = 3600.0,
    keep: Annotated[float | None, options.age("Prune daily what is older, as in 90d.")] = None,
    address: options.Address = None,
) -> None:
    """Keep the farm up, with a tracker for TVM clients, a status page and Prometheus metrics."""
    from farm.web.server import serve_http

    http = parse_address(listen, "--listen")
    service = farm.Service(
        config.load_inventory(inventory),
        parse_address(tracker, "--tracker"),
        dict(map(_site_tracker, site_trackers or ())),
        os.environ.get("FARM_TOKEN") or None,
        address,
        workloads or (),
        every,
        keep,
    )
    for handler in log.handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    standing = farm.Standing(service)
    with standing.running(functools.partial(serve_http, *http, allowed_hosts=allowed_hosts or ())) as bound:
        tracking = format_address(standing.status().trackers[""])
        log.info("serving http://%s, tracker at %s", format_address(bound), tracking)
        if not is_loopback(bound[0]):
            log.warning("whoever reaches %s can read the farm's devices and results", format_address(bound))
        while not terminated.wait(1):
            standing.check()
        log.info("stopping")


def node(
    head: Annotated[str, typer.Argument(metavar="HEAD", help="HOST:PORT of the controller's node.")],
    own_host: Annotated[
        str | None,
        typer.Option("--join-from", metavar="HOST", help="This machine's address. Else it is the head."),
    ] = None,
    sites: Annotated[
        list[str] | None, typer.Option("--site", help="A site whose devices it reaches.")
    ] = None,
) -> None:
    """Run a Ray node, for a farm that spans several machines."""
    farm.run_node(head, own_host, sites or ())


def _site_tracker(text: str) -> tuple[str, tuple[str, int]]:
    site, _, address = text.partition("=")
    if not (site and address):
        raise InputError(f'--site-tracker takes SITE=HOST:PORT, not "{text}"')
    return site, parse_address(address, "--site-tracker")

"""Has a request's engine make its artifact, unless the cache has it."""

from __future__ import annotations

import functools
from dataclasses import replace

from farm.compiler.frontend import evaluation
from farm.compiler.pipeline import refuse_impossible
from farm.core.artifact import Artifact, BuildRequest
from farm.core.errors import BuildFailed, InputError
from farm.core.workload import Engine, Library, PythonKernel, Workload
from farm.engines import cache, runtimes, tvm
from farm.workloads import snapshots
from farm.workloads.check import check_workload


def build(request: BuildRequest) -> Artifact:
    try:
        if request.workload.snapshot is None:
            request = replace(request, workload=_as_it_is_now(request.workload))
        refuse_impossible(request)
        make = tvm.make if request.variant.engine == Engine.TVM else runtimes.make
        return cache.get_or_build(request, functools.partial(make, request))
    except InputError as error:  # A file changed after it was checked; that ends only this job.
        raise BuildFailed(str(error)) from None
    except OSError as error:
        raise BuildFailed(
            f"cannot write to the cache ({error}); free some space, or set FARM_CACHE"
        ) from None


def _as_it_is_now(workload: Workload) -> Workload:
    check_workload(workload)
    snapshot = snapshots.take(workload)
    if isinstance(workload.definition, PythonKernel | Library):
        snapshot = evaluation.added_to(snapshot, workload)
    return replace(workload, snapshot=snapshot)

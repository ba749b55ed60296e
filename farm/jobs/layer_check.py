"""Verifies each layer of a quantised model on a device, before the model is timed there."""

from __future__ import annotations

from dataclasses import replace

from farm.core.errors import JobError, WrongResult
from farm.core.wording import variant_title
from farm.jobs.first_wrong_node import verify_inside
from farm.jobs.session import Deployment, DeviceSession


class LayerChecks:
    """Jobs that share an artifact and a device share its check."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[object, ...], JobError | None] = {}

    async def verify(self, session: DeviceSession, deployment: Deployment) -> tuple[str, ...]:
        """Raise `WrongResult` for a wrong layer. Return a warning if the layers cannot be run apart."""
        request, reference = deployment.request, deployment.artifact.reference
        if not (request and reference and reference.has_layers) or reference.least_cosine is not None:
            return ()
        if (key := (session.name, deployment.artifact.digest, reference.tolerance)) not in self._outcomes:
            session.activity = (
                f"verifying the layers of {request.workload.name} ({variant_title(request.variant.name)})"
            )
            try:
                await verify_inside(session, replace(request, log=None))
                self._outcomes[key] = None
            except JobError as error:
                if session.lost:
                    raise
                self._outcomes[key] = error
            finally:
                session.release()
        if isinstance(failure := self._outcomes[key], WrongResult):
            raise WrongResult(f"on the reference's own input to it, {failure}")
        return (f"it is verified only as a whole, not layer by layer: {failure}",) if failure else ()

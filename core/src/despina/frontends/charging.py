"""Counts what a job builds from a request's body against --max-pending-bytes."""

from collections.abc import Callable

from despina.base.errors import Unavailable
from despina.base.offload import Charge
from despina.frontends.net.admission import AdmissionController


def charge_through(hold: Callable[[int], bool], admission: AdmissionController, protocol: str) -> Charge:
    """The `charge` for `offload`. `hold` adds bytes to those of the request, and says whether there was room."""

    def charge(size: int) -> None:
        if not hold(size):
            raise Unavailable(admission.overloaded(protocol))

    return charge

"""The IBM account. Its token stays inside IBM's client, and is removed from whatever the service says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qiskit.exceptions import QiskitError
from qiskit_ibm_runtime import QiskitRuntimeService
from qiskit_ibm_runtime.accounts import AccountNotFoundError
from requests import RequestException

from qlab._base.storage import content_hash
from qlab.hardware.errors import ServiceError


def connect(name: str | None = None, instance: str | None = None) -> Any:
    """The service of the saved account (the default one, or `name`) or of `QISKIT_IBM_TOKEN`."""
    try:
        return QiskitRuntimeService(name=name, instance=instance)
    except AccountNotFoundError:
        raise ServiceError(
            f"No IBM Quantum account{f' named {name!r}' if name else ''} was found. Save one with "
            "QiskitRuntimeService.save_account(...), or set QISKIT_IBM_TOKEN and QISKIT_IBM_INSTANCE."
        ) from None
    except (QiskitError, OSError, ValueError) as error:
        # The client's own words can quote the token, and there is no service yet to say what it is.
        raise ServiceError(
            f"Could not sign in to IBM Quantum ({type(error).__name__}). "
            "Check the network, and the account's token and instance."
        ) from None


def instance_mark(crn: str) -> str:
    """Recognises an instance without recording its name, which holds the account's number."""
    return content_hash(crn)[:16]


def without_token(service: Any, text: str) -> str:
    return text.replace(service.active_account()["token"], "<token>")


@contextmanager
def talking_to(service: Any, purpose: str) -> Iterator[None]:
    """Turn the client's errors into a `ServiceError` that has the HTTP status and not the token."""
    try:
        yield
    except (QiskitError, OSError) as error:
        message = without_token(service, f"Could not {purpose}: {getattr(error, 'message', error)}")
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, RequestException):
            cause = cause.__context__
        if (response := getattr(cause, "response", None)) is None:
            raise ServiceError(message) from None
        pause = response.headers.get("Retry-After", "")
        raise ServiceError(message, response.status_code, int(pause) if pause.isdigit() else None) from None

"""What can stop a hardware run."""


class BudgetError(ValueError):
    """The estimate does not fit the stated budget, or the quota that the account has left."""


class OnlyNoise(ValueError):
    """The backend cannot tell equal rows from different ones."""


class IncompleteRun(RuntimeError, AttributeError):
    """A matrix was asked for before all its jobs were in."""


class ServiceError(RuntimeError):
    """IBM's service could not be reached, or refused. `http_status` is None if it gave no answer."""

    def __init__(self, message: str, http_status: int | None = None, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.http_status, self.retry_after = http_status, retry_after

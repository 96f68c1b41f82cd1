"""Why a file is left out of a corpus."""

EMPTY = "empty"
NOT_PE = "not a PE file"
MALFORMED = "malformed PE header"
TOO_LARGE = "too large"
UNREADABLE = "unreadable"
MISSING = "missing"
DUPLICATE = "duplicate"
CONFLICT = "conflicting labels"


class Skip(Exception):
    """One file cannot be used; the run goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


def unreadable(error: Exception) -> Skip:
    # An OSError's full text holds the absolute path, which does not belong in a report.
    return Skip(UNREADABLE, getattr(error, "strerror", None) or str(error) or type(error).__name__)

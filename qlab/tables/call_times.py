"""To be deleted."""

from qlab.tables.calls import check_timezone  # noqa: F401

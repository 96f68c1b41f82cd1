"""To be deleted."""

from qlab.tables.times import ANY_ORDER, DateOrderError  # noqa: F401

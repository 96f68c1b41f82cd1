"""Moving to `cells`."""

from qlab.tables.cells import decimal_mark, number_share, to_numbers

__all__ = ["decimal_mark", "number_share", "to_numbers"]

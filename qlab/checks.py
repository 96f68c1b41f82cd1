"""Checks of settings, and hints for misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """The setting as an int, if it is a whole number in its range."""
    whole = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if whole is None or whole < least or (most is not None and whole > most):
        allowed = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number {allowed}; got {value!r}.")
    return whole


def require_new_csv(out: Path | None) -> None:
    """A command's --out, checked before the work starts."""
    if out and out.exists():
        raise FileExistsError(f"{out} exists already. Give --out a new name, or remove that file.")
    if out and out.suffix.lower() not in ("", ".csv", ".txt"):
        raise ValueError(f"--out writes a CSV file, so name it {out.with_suffix('.csv')}.")


def suggestion(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence with the nearest known name. If none is near: `otherwise`, or a list of them all."""
    spellings = {option.lower(): option for option in known}
    if nearest := get_close_matches(str(name).lower(), spellings, 1, 0.55):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return otherwise or f"Choose from {', '.join(spellings.values())}."

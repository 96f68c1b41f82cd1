"""Checks made before work starts: of settings, of names and of memory."""

from collections.abc import Collection, Iterable
from decimal import Decimal
from difflib import get_close_matches
from math import inf
from numbers import Integral, Real
from pathlib import Path

from qlab._base.limits import available_memory

ALWAYS_FITS = 32 * 2**20  # asking the system costs more than a small request does


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """The setting as an int, if it is a whole number in its range."""
    whole = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if whole is None or whole < least or (most is not None and whole > most):
        allowed = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be a whole number {allowed}; got {value!r}.")
    return whole


def require_number(name: str, value: object, low: float = 0, high: float = inf, ends: bool = False) -> float:
    """The setting as a float, if it is a finite number between `low` and `high` or, with `ends`, on them."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else inf
    if abs(number) < inf and (low <= number <= high if ends else low < number < high):
        return number
    if high < inf:
        allowed = f"from {low:g} to {high:g}" if ends else f"between {low:g} and {high:g}"
    else:
        allowed = (
            f"a number of at least {low:g}" if ends else f"above {low:g}" if low else "a positive number"
        )
    raise ValueError(f"{name} must be {allowed}; got {value!r}.")


def require_choice(what: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"Unknown {what} {value!r}. {suggestion(value, known)}")
    return value


def require_new_file(out: Path | None, *inputs: str | Path | None, overwrite: bool | None = None) -> None:
    """A command's --out, checked before the work starts. `overwrite` is None if it has no such option."""
    require_not_an_input(out, *inputs)
    if out and out.exists() and not overwrite:
        remedy = "remove that file" if overwrite is None else "pass --overwrite"
        raise FileExistsError(f"{out} exists already. Give --out a new name, or {remedy}.")


def require_csv_name(out: Path | None) -> None:
    if out and out.suffix.lower() not in ("", ".csv", ".txt"):
        raise ValueError(f"--out writes a CSV file, so name it {out.with_suffix('.csv')}.")


def require_not_an_input(out: str | Path | None, *inputs: str | Path | None) -> None:
    """Refuse an output that would replace an input, or a file in an input folder, by any name or link."""
    if not out or not Path(out).expanduser().exists():
        return
    target = Path(out).expanduser().resolve()
    for given in filter(None, inputs):
        source = Path(given).expanduser()
        if source.exists() and any(source.samefile(place) for place in (target, *target.parents)):
            raise ValueError(
                f"Writing {out} would replace data that is read from {given}. Give it another name."
            )


def suggestion(name: object, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence with the nearest known name. If none is near: `otherwise`, or a list of them all."""
    spellings = {option.lower(): option for option in known}
    if nearest := get_close_matches(str(name).lower(), spellings, 1, 0.55):
        return f"Did you mean {spellings[nearest[0]]!r}?"
    return otherwise or f"Choose from {', '.join(spellings.values())}."


def require_memory(n_bytes: float, what: str, remedy: str = "Use fewer rows or fewer qubits.") -> None:
    if n_bytes > ALWAYS_FITS and n_bytes > (available := available_memory()):
        raise MemoryError(
            f"{what} would need {readable_bytes(n_bytes)} of memory, "
            f"and {readable_bytes(available)} is free. {remedy}"
        )


def readable_bytes(n_bytes: float) -> str:
    """
    >>> readable_bytes(2.5e9), readable_bytes(16 * 2**165)
    ('2.5 GB', '7.5e+50 bytes')
    """
    for power, unit in enumerate(("kB", "MB", "GB", "TB", "PB"), start=1):
        if n_bytes < 1000 ** (power + 1):
            return f"{n_bytes / 1000**power:.1f} {unit}"
    return f"{Decimal(n_bytes):.1e} bytes"  # a float overflows at about a thousand qubits

"""Options that several commands share."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from typing import Any


def with_options(shared: Iterable[Parameter]) -> Callable[[Any], Any]:
    """Typer shows the `shared` parameters in place of a command's last one, `**options`, which gets them."""

    def decorate(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        # Typer passes everything by name, so those without a default may follow those with one.
        named = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in (*own, *shared)]
        command.__signature__ = Signature(named)
        return command

    return decorate

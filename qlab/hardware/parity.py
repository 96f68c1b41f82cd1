"""Blocks of CX and RZ gates, and a short way to run them on a line of qubits.

After some CX gates each wire holds the parity of a set of inputs, written here as a bit mask. An RZ on
that wire is a phase on that parity, wherever and whenever it is applied.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Gate(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    angle: Any = None


def diagonal_phases(block: Sequence[Gate], width: int) -> dict[int, Any] | None:
    """The angle on each parity, or None if the block has other gates or its CX gates do not cancel."""
    inputs = [1 << qubit for qubit in range(width)]
    wires, phases = list(inputs), dict[int, Any]()
    for name, qubits, angle in block:
        mask = wires[qubits[0]]
        if name == "cx":
            wires[qubits[1]] ^= mask
        elif name == "rz":
            phases[mask] = phases[mask] + angle if mask in phases else angle
        else:
            return None
    return phases if wires == inputs else None


def twine(block: Sequence[Gate], width: int) -> tuple[list[Gate], list[int]] | None:
    """The block from width² − 2 CX gates between neighbours, and the wire on which each input ends.

    Two CX gates in opposite directions move an input one step along the line and leave its parity with
    the neighbour behind, so no SWAP is needed. None unless the block is diagonal, has no parity of more
    than two qubits, and couples more pairs than a line has.
    """
    phases = diagonal_phases(block, width) or {}
    sizes = [mask.bit_count() for mask in phases]
    if sizes.count(2) < width or max(sizes) > 2:
        return None
    steps = []
    for length in range(width - 1, 0, -1):
        for wire in range(length):
            steps += [(wire + 1, wire), (wire, wire + 1)]
    steps.pop()  # the last pair has been seen, and decoding works from here too
    steps += [(wire + 1, wire) for wire in range(width - 2, -1, -1)]

    wires, waiting = [1 << qubit for qubit in range(width)], dict(phases)
    gates = [Gate("rz", (wire,), waiting.pop(mask)) for wire, mask in enumerate(wires) if mask in waiting]
    for control, target in steps:
        wires[target] ^= wires[control]
        gates.append(Gate("cx", (control, target)))
        if wires[target] in waiting:
            gates.append(Gate("rz", (target,), waiting.pop(wires[target])))
    return gates, [wires.index(1 << qubit) for qubit in range(width)]

"""What `submit`, `status` and `collect` hand back."""

from collections import Counter

import numpy as np

from qlab.hardware.counts import Counts
from qlab.hardware.errors import IncompleteRun, OnlyNoise
from qlab.hardware.ledger import FAILED, UNSENT, WAITING, Ledger
from qlab.hardware.mitigation import correct_depolarising, is_only_noise
from qlab.quantum.repair import nearest_psd

WORDS = {
    "COLLECTED": "collected",
    "DONE": "done",
    "RUNNING": "running",
    "QUEUED": "queued",
    "SENDING": "unconfirmed",
    "PLANNED": "not sent",
    "ERROR": "failed",
    "CANCELLED": "cancelled",
    "MISSING": "missing",
}


class Status:
    """A run's jobs (the latest attempt at each chunk), and what to do next."""

    def __init__(self, ledger: Ledger) -> None:
        self.folder, self.plan, self.jobs = ledger.folder, ledger.plan, ledger.jobs
        self.qpu_seconds = ledger.committed_seconds if ledger.plan.on_device else 0.0
        self.states = Counter(job.state for job in self.jobs)
        self.complete = self.states["COLLECTED"] == len(self.jobs)

    def __repr__(self) -> str:
        tally = ", ".join(
            f"{self.states[state]} {word}" for state, word in WORDS.items() if self.states[state]
        )
        lines = [f"Jobs on the {self.plan.origin}: {tally or 'none needed'}."]
        if self.plan.on_device:
            lines.append(f"QPU seconds billed or expected: {self.qpu_seconds:,.0f}.")
        lines += [f"Chunk {job.chunk}: {job.note}" for job in self.jobs if job.note and job.state in FAILED]
        for states, advice in (
            (UNSENT, "To send the rest, submit again or use `qlab hardware resume`."),
            (FAILED, "To send only the lost chunks again: `qlab hardware resume --retry-failed`."),
            (("DONE",), "Collect to store the finished jobs."),
            (WAITING, "Collect later; this process need not keep running."),
        ):
            if any(self.states[state] for state in states):
                lines.append(advice)
        return "\n".join(lines)


class Result(Status):
    """The matrices of a complete run. Until `complete`, asking for one raises `IncompleteRun`."""

    def __init__(self, ledger: Ledger, mitigate: bool) -> None:
        super().__init__(ledger)
        self._built = _build(ledger, mitigate) if self.complete else None

    @property
    def matrices(self) -> dict[str, np.ndarray]:
        if self._built is None:
            raise IncompleteRun(f"The matrices are not complete yet. {self!r}")
        return self._built

    def _matrix(self, name: str) -> np.ndarray:
        if name not in self.matrices:
            raise AttributeError(f"The run has no {name} matrix, because it was submitted with test_only.")
        return self.matrices[name]

    @property
    def train(self) -> np.ndarray:
        """Corrected, then made positive semidefinite."""
        return self._matrix("train")

    @property
    def test(self) -> np.ndarray:
        """Corrected; test rows × training rows."""
        return self._matrix("test")

    @property
    def raw_train(self) -> np.ndarray:
        """The measured frequencies. Equal rows count as 1, as they do in Qiskit."""
        return self._matrix("raw_train")

    @property
    def raw_test(self) -> np.ndarray:
        return self._matrix("raw_test")

    @property
    def unrepaired_train(self) -> np.ndarray:
        """Corrected only. Its negative eigenvalues show how much noise is left."""
        return self._matrix("unrepaired_train")

    @property
    def diagonals(self) -> np.ndarray:
        """What equal rows measured (jobs × tiles); 1 without noise."""
        return self._matrix("diagonals")


def _build(ledger: Ledger, mitigate: bool) -> dict[str, np.ndarray]:
    plan, tiles = ledger.plan, len(ledger.plan.layout)
    raw, corrected = np.empty((2, len(plan.pairs)))
    diagonals = np.empty((plan.jobs, tiles))
    for chunk, (start, stop, _) in enumerate(plan.chunks):
        zeros, shots = Counts.load(ledger.counts_path(chunk)).zeros_and_shots()
        pairs, tile_of = stop - start, np.arange(len(shots)) % tiles
        raw[start:stop] = zeros[:pairs] / shots[:pairs]
        calibration_shots = np.bincount(tile_of[pairs:], shots[pairs:])
        diagonals[chunk] = np.bincount(tile_of[pairs:], zeros[pairs:]) / calibration_shots
        if not mitigate:
            continue
        for qubits, diagonal, taken in zip(plan.layout, diagonals[chunk], calibration_shots, strict=True):
            if is_only_noise(diagonal, int(taken), plan.width):
                raise OnlyNoise(
                    f"{plan.backend} returned only noise on qubits {qubits}: equal rows, which should give a "
                    f"diagonal of 1, gave {diagonal:.3f} in {taken:,.0f} shots, and random bits give "
                    f"{2.0**-plan.width:.3f}. Use other qubits, a shallower circuit, more shots or another "
                    "backend. The counts are kept, and mitigate=False (--raw) shows them."
                )
        corrected[start:stop] = correct_depolarising(
            raw[start:stop], diagonals[chunk, tile_of[:pairs]], plan.width
        )
    raw_train, raw_test = plan.pairs.matrices(raw)
    train, test = plan.pairs.matrices(corrected if mitigate else raw)
    built = {"test": test, "raw_test": raw_test, "diagonals": diagonals}
    if plan.inputs.options.test_only:
        return built
    repaired = nearest_psd(train) if mitigate else train.copy()
    return {"train": repaired, "raw_train": raw_train, "unrepaired_train": train} | built

"""Jobs on a noise model. They wait in the ledger like any others, and are simulated when collected."""

import numpy as np

from qlab._base.progress import progress
from qlab._base.storage import content_hash
from qlab.hardware.counts import Counts
from qlab.hardware.ledger import WAITING, Job
from qlab.hardware.noise import NoisyTile
from qlab.hardware.runplan import Plan


class SimulatedJobs:
    """Has the methods of `DeviceJobs`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def require_quota(self, seconds: float) -> None:
        """A model has no quota."""

    def open_session(self, seconds: int) -> str | None:
        return None

    def close_session(self, session: str) -> None:
        """A model opens none."""

    def send(self, job: Job) -> str:
        return f"simulated-{job.chunk}-{job.attempt}"

    def find(self) -> list[tuple[int, int, str]]:
        return []

    def refresh(self, job: Job) -> None:
        if job.state in WAITING:
            job.state = "DONE"

    def cancel(self, job: Job) -> None:
        job.state = "CANCELLED"

    def counts(self, job: Job) -> Counts | None:
        plan, options = self._plan, self._plan.inputs.options
        bindings, tiles, parts = plan.bindings(job.chunk), len(plan.layout), []
        # Other rows get other noise under one seed.
        random = np.random.default_rng(
            [options.seed, int(content_hash(job.chunk, bindings.round(6))[:16], 16)]
        )
        with progress(None, f"Simulating {plan.backend}", total=len(bindings) * tiles) as bar:
            for tile, qubits in enumerate(plan.layout):
                first = 0
                for chances in NoisyTile(plan.circuit, qubits, plan.noise).probabilities(bindings):
                    drawn = random.multinomial(options.shots, chances)
                    rounds, outcomes = np.nonzero(drawn)
                    parts.append(Counts((first + rounds) * tiles + tile, outcomes, drawn[rounds, outcomes]))
                    first += len(drawn)
                    bar.update(len(drawn))
        return Counts.joined(parts)

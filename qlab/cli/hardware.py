"""`qlab hardware ...`. Imports wait until a command runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(help="Kernel matrices from an IBM device or its noise model.", no_args_is_help=True)

INCOMPLETE = 3  # exit status of `collect` while jobs are out; 1 is an error and 2 a wrong option

Folder = Annotated[Path, Argument(help="The folder with the run's ledger.")]
Train = Annotated[Path, Argument(help="Table of training rows, one column of angles a qubit.")]
Test = Annotated[Path | None, Argument(help="Table of test rows, with the same columns.")]
Map = Annotated[str, Option("--map", help="zz, pauli, zzphi or z.")]
Backend = Annotated[str, Option(help="A model such as fake_torino, a device such as ibm_fez, or least_busy.")]
Qubits = Annotated[list[int] | None, Option("--qubit", help="A physical qubit to choose from; repeat it.")]
Tiles = Annotated[int, Option(help="The most pairs to run side by side.")]
Mode = Annotated[str, Option(help="job, batch or session.")]
Executions = Annotated[int, Option(help="The most rounds × shots in one job.")]
Budget = Annotated[float | None, Option(help="The most QPU seconds for the whole run. A device needs it.")]
Account = Annotated[str | None, Option(help="The name of a saved IBM account, if not the default one.")]


@app.command()
def plan(
    train: Train,
    test: Test = None,
    feature_map: Map = "zz",
    reps: int = 2,
    entanglement: str = "full",
    backend: Backend = "fake_torino",
    shots: int = 1000,
    qubits: Qubits = None,
    tiles: Tiles = 1,
    mode: Mode = "job",
    max_executions: Executions = 10_000_000,
    account: Account = None,
) -> None:
    """Show the layout, jobs and price. Sends nothing."""
    from qlab import hardware

    problem = _problem(train, test, feature_map, reps, entanglement)
    options = {
        "shots": shots,
        "qubits": qubits,
        "tiles": tiles,
        "mode": mode,
        "max_executions": max_executions,
    }
    typer.echo(hardware.plan(*problem, backend=backend, service=_service(account), **options))


@app.command()
def submit(
    folder: Folder,
    train: Train,
    test: Test = None,
    feature_map: Map = "zz",
    reps: int = 2,
    entanglement: str = "full",
    backend: Backend = "fake_torino",
    shots: int = 1000,
    qubits: Qubits = None,
    tiles: Tiles = 1,
    mode: Mode = "job",
    max_executions: Executions = 10_000_000,
    budget_seconds: Budget = None,
    account: Account = None,
) -> None:
    """Send the jobs and return. Safe to run again: nothing is sent twice."""
    from qlab import hardware

    problem = _problem(train, test, feature_map, reps, entanglement)
    options = {
        "shots": shots,
        "qubits": qubits,
        "tiles": tiles,
        "mode": mode,
        "max_executions": max_executions,
    }
    sent = hardware.submit(
        *problem,
        folder=folder,
        backend=backend,
        budget_seconds=budget_seconds,
        service=_service(account),
        **options,
    )
    typer.echo(f"{sent.plan}\n\n{sent}")


@app.command()
def resume(
    folder: Folder,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also failed and cancelled chunks.")] = False,
    budget_seconds: Budget = None,
    account: Account = None,
) -> None:
    """Send what an interrupted submission did not."""
    from qlab import hardware

    service = _service(account)
    typer.echo(
        hardware.resume(folder, retry_failed=retry_failed, budget_seconds=budget_seconds, service=service)
    )


@app.command()
def status(folder: Folder, account: Account = None) -> None:
    """Show the state of each job."""
    from qlab import hardware

    now = hardware.status(folder, service=_service(account))
    for job in now.jobs:
        typer.echo(f"chunk {job.chunk:<4}{job.state:<11}{job.id or ''}")
    typer.echo(now)


@app.command()
def collect(
    folder: Folder,
    wait: Annotated[float, Option(help="Seconds to keep waiting for queued jobs.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Write only the matrices as measured.")] = False,
    account: Account = None,
) -> None:
    """Store finished jobs, and write the matrices once all are in. Until then the exit status is 3."""
    from qlab import hardware
    from qlab.hardware.runplan import save_arrays

    result = hardware.collect(folder, wait=wait, mitigate=not raw, service=_service(account))
    typer.echo(result)
    if not result.complete:
        raise typer.Exit(INCOMPLETE)
    matrices = {name: m for name, m in result.matrices.items() if not raw or name.startswith("raw")}
    path = result.folder / ("raw_matrices.npz" if raw else "matrices.npz")
    save_arrays(path, origin=result.plan.origin, **matrices)
    typer.echo(f"Wrote {', '.join(matrices)} to {path}")


@app.command()
def cancel(folder: Folder, account: Account = None) -> None:
    """Stop the jobs that have not finished."""
    from qlab import hardware

    typer.echo(hardware.cancel(folder, service=_service(account)))


def _service(account: str | None) -> Any:
    if account is None:
        return None
    from qlab.hardware.account import connect

    return connect(account)


def _problem(train: Path, test: Path | None, name: str, reps: int, entanglement: str) -> tuple[Any, Any, Any]:
    from qlab.hardware.anglefiles import read_angles
    from qlab.quantum.maps import feature_map

    X_train, X_test = read_angles(train, test)
    return feature_map(name, X_train.shape[1], reps, entanglement), X_train, X_test

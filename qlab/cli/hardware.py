"""`qlab hardware ...`. Imports wait until a command runs, so that `--help` is quick."""

from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qlab
from qlab._base.advice import InputError

app = typer.Typer(help="Kernel matrices from an IBM device or its noise model.", no_args_is_help=True)

NOT_ANGLES = ("label", "class", "target", "id", "index", "unnamed: 0")
INCOMPLETE = 3  # exit status of `collect` while jobs are out; 1 is an error and 2 a wrong option
ONLY_FOR_SENDING = ("folder", "budget_seconds", "quota_seconds")

Folder = Annotated[Path, Argument(help="The folder with the run's ledger.")]
Train = Annotated[Path, Argument(help="Table of training rows, one column of angles a qubit.")]
Test = Annotated[Path | None, Argument(help="Table of test rows, with the same columns.")]
Map = Annotated[str, Option("--map", help="zz, pauli, zzphi or z.")]
Bandwidth = Annotated[float, Option(help="Multiplies every angle.")]
Method = Annotated[str | None, Option(help="pairs (the default), states, or projected for that kernel.")]
Gamma = Annotated[float | None, Option(help="The projected kernel's γ; 1 by default.")]
Backend = Annotated[str, Option(help="A model such as fake_boston, a device such as ibm_fez, or least_busy.")]
Shots = Annotated[int | None, Option(help="For each pair, or each basis of a row. The method has a default.")]
Qubits = Annotated[list[int] | None, Option("--qubit", help="A physical qubit to choose from; repeat it.")]
Tiles = Annotated[int, Option(help="The most copies of the circuit to run side by side.")]
Mode = Annotated[str, Option(help="job, batch or session.")]
Executions = Annotated[int, Option(help="The most rounds × shots in one job.")]
TestOnly = Annotated[bool, Option("--test-only", help="Do not measure the training matrix.")]
Reference = Annotated[Path | None, Option(help="A run that has measured the training rows' states.")]
Budget = Annotated[float | None, Option(help="The most QPU seconds for the whole run. A device needs it.")]
Quota = Annotated[float | None, Option(help="The QPU seconds that are left, if IBM does not say.")]
Account = Annotated[str | None, Option(help="The name of a saved IBM account, if not the default one.")]


@app.command()
def submit(
    folder: Folder,
    train: Train,
    test: Test = None,
    feature_map: Map = "zz",
    reps: int = 2,
    entanglement: str = "full",
    bandwidth: Bandwidth = 1.0,
    method: Method = None,
    gamma: Gamma = None,
    backend: Backend = "fake_torino",
    shots: Shots = None,
    qubits: Qubits = None,
    tiles: Tiles = 1,
    mode: Mode = "job",
    max_executions: Executions = 10_000_000,
    test_only: TestOnly = False,
    reference: Reference = None,
    budget_seconds: Budget = None,
    quota_seconds: Quota = None,
    encoding: str | None = None,
    account: Account = None,
) -> None:
    """Send the jobs and return. Safe to run again: nothing is sent twice."""
    sent = qlab.hardware.submit(**_request(**locals()))
    typer.echo(f"{sent.plan}\n\n{sent}")


@app.command()
def plan(**options: Any) -> None:
    """Show the layout, the jobs and the price by each method. Sends nothing."""
    typer.echo(qlab.hardware.plan(**_request(**options)))


# Typer reads a command's options from its signature, and `plan` has those of `submit`.
_shared = [option for name, option in signature(submit).parameters.items() if name not in ONLY_FOR_SENDING]
plan.__signature__ = Signature(_shared)  # type: ignore[attr-defined]


@app.command()
def resume(
    folder: Folder,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Also failed and cancelled chunks.")] = False,
    budget_seconds: Budget = None,
    quota_seconds: Quota = None,
    qubits: Qubits = None,
    account: Account = None,
) -> None:
    """Send what an interrupted submission did not."""
    typer.echo(qlab.hardware.resume(**_with_service(**locals())))


@app.command()
def status(folder: Folder, account: Account = None) -> None:
    """Show the state of each job."""
    now = qlab.hardware.status(folder, **_with_service(account))
    for job in now.jobs:
        typer.echo(f"chunk {job.chunk:<4}{job.state:<11}{job.id or ''}")
    typer.echo(now)


@app.command()
def collect(
    folder: Folder,
    wait: Annotated[float, Option(help="Seconds to keep waiting for queued jobs.")] = 0,
    raw: Annotated[bool, Option("--raw", "--no-mitigate", help="Write the matrices as measured.")] = False,
    account: Account = None,
) -> None:
    """Store finished jobs, and write the matrices once all are in. Until then the exit status is 3."""
    from qlab._base.storage import write_arrays

    result = qlab.hardware.collect(folder, wait=wait, mitigate=not raw, **_with_service(account))
    typer.echo(result)
    if not result.complete:
        raise typer.Exit(INCOMPLETE)
    names = ["raw_train", "raw_test"] + ([] if raw else ["train", "test", "unrepaired_train", "diagonals"])
    matrices = {name: getattr(result, name) for name in names if hasattr(result, name)}
    path = result.folder / ("raw_matrices.npz" if raw else "matrices.npz")
    write_arrays(path, 1, origin=result.plan.origin, **matrices)
    typer.echo(f"Wrote {', '.join(matrices)} to {path}")


@app.command()
def cancel(folder: Folder, account: Account = None) -> None:
    """Stop the jobs that have not finished."""
    typer.echo(qlab.hardware.cancel(folder, **_with_service(account)))


def _with_service(account: str | None, **options: Any) -> dict[str, Any]:
    if account is None:
        return options
    from qlab.hardware.device import connect

    return options | {"service": connect(account)}


def _request(train: Path, test: Path | None, gamma: float | None, **options: Any) -> dict[str, Any]:
    encoding = options.pop("encoding")
    X_train = read_angles(train, encoding)
    X_test = read_angles(test, encoding) if test else X_train[:0]
    if set(X_test) != set(X_train):
        raise ValueError(f"{train.name} has the columns {list(X_train)}, but the test has {list(X_test)}.")
    shape = X_train.shape[1], options.pop("reps"), options.pop("entanglement")
    circuit, bandwidth = qlab.feature_map(options.pop("feature_map"), *shape), options.pop("bandwidth")
    if options["method"] == "projected":
        kernel = qlab.ProjectedKernel(circuit, bandwidth=bandwidth, gamma=1.0 if gamma is None else gamma)
    elif gamma is None:
        kernel = qlab.FidelityKernel(circuit, bandwidth=bandwidth)
    else:
        raise InputError("Only the projected kernel has a gamma.", {"method": "projected"})
    return _with_service(circuit=kernel, X_train=X_train, X_test=X_test[X_train.columns], **options)


def read_angles(path: Path, encoding: str | None = None) -> Any:
    """A table of angles alone. No row may be left out, as the matrices must line up with their labels."""
    import numpy as np

    from qlab.tables.cells import normalise, to_numbers
    from qlab.tables.files import read_rows

    rows = read_rows(path, encoding=encoding, skipped="raise").rename(columns=normalise)
    if rows.empty:
        raise ValueError(f"{path.name} has no rows.")
    names = list(rows.columns)
    if unwanted := [name for name in names if name in NOT_ANGLES or names.count(name) > 1]:
        raise ValueError(f"{path.name}: column {unwanted[0]!r} would become a qubit. Keep only the angles.")
    # pandas heads an array's columns with 0, 1, 2. Any other number there may be an angle.
    if np.isfinite(to_numbers(rows.columns.to_series())).any() and names != list(map(str, range(len(names)))):
        raise ValueError(f"{path.name} may begin with a row of angles. Put names such as x0, x1 above it.")
    angles = rows.apply(to_numbers, grouped=False)
    if len(faults := np.argwhere(~np.isfinite(angles.to_numpy(float)))):
        row, column = faults[0]
        cell = str(rows.iat[row, column])[:60]
        fault = "is empty" if rows.isna().iat[row, column] else f"holds {cell!r}, which is no angle"
        raise ValueError(f"{path.name}: column {names[column]!r} of data row {row + 1} {fault}.")
    return angles

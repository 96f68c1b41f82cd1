"""`qlab hardware ...`. Imports wait until a command runs, so that `--help` is quick."""

from inspect import signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import qlab
from qlab._base.advice import InputError
from qlab.cli.options import with_options

app = typer.Typer(help="Kernel matrices from an IBM device or its noise model.", no_args_is_help=True)

NOT_ANGLES = ("label", "class", "target", "id", "index", "unnamed: 0")
INCOMPLETE = 3  # exit status of `collect` while jobs are out; 1 is an error and 2 a wrong option

Folder = Annotated[Path, Argument(help="The folder with the run's ledger.")]
Train = Annotated[Path, Argument(help="Table of training rows, with a column of angles for each parameter.")]
Test = Annotated[Path | None, Argument(help="Table of test rows, with the same columns.")]
Map = Annotated[str, Option("--map", help="A name such as zz, a .qpy or .qasm file, or module:function.")]
Reps = Annotated[int | None, Option(help="The repetitions of a named map; 2 for most.")]
Entanglement = Annotated[str | None, Option(help="Which qubits a named map couples, such as full or linear.")]
Bandwidth = Annotated[float, Option(help="Multiplies every angle.")]
Method = Annotated[str | None, Option(help="pairs (the default), states, or projected for that kernel.")]
Gamma = Annotated[float | None, Option(help="The projected kernel's γ; 1 by default.")]
Backend = Annotated[str, Option(help="A model such as fake_boston, a device such as ibm_fez, or least_busy.")]
Shots = Annotated[int | None, Option(help="For each pair, or each basis of a row. The method has a default.")]
Rewrite = Annotated[bool | None, Option(help="Shorten the circuit (the default), or run it as written.")]
TwirlGates = Annotated[bool | None, Option(help="Pauli twirling; by default on a device.")]
TwirlReadout = Annotated[bool | None, Option(help="Random flips before the readout; by default on a device.")]
Decoupling = Annotated[bool | None, Option(help="Dynamical decoupling; by default on a device.")]
Qubits = Annotated[list[int] | None, Option("--qubit", help="A physical qubit to choose from; repeat it.")]
Tiles = Annotated[int, Option(help="The most copies of the circuit to run side by side.")]
Mode = Annotated[str, Option(help="job, batch or session.")]
Executions = Annotated[int, Option(help="The most rounds × shots in one job.")]
TestOnly = Annotated[bool, Option("--test-only", help="Do not measure the training matrix.")]
Reference = Annotated[Path | None, Option(help="A run that has measured the training rows' states.")]
Budget = Annotated[float | None, Option(help="The most QPU seconds for the whole run. A device needs it.")]
Quota = Annotated[float | None, Option(help="The QPU seconds that are left, if IBM does not say.")]
Account = Annotated[str | None, Option(help="The name of a saved IBM account, if not the default one.")]


def _request(
    train: Train,
    test: Test = None,
    feature_map: Map = "zz",
    reps: Reps = None,
    entanglement: Entanglement = None,
    bandwidth: Bandwidth = 1.0,
    method: Method = None,
    gamma: Gamma = None,
    backend: Backend = "fake_torino",
    shots: Shots = None,
    qubits: Qubits = None,
    tiles: Tiles = 1,
    rewrite: Rewrite = None,
    twirl_gates: TwirlGates = None,
    twirl_measurements: TwirlReadout = None,
    decoupling: Decoupling = None,
    mode: Mode = "job",
    max_executions: Executions = 10_000_000,
    test_only: TestOnly = False,
    reference: Reference = None,
    encoding: str | None = None,
    account: Account = None,
) -> dict[str, Any]:
    """The keywords of `hardware.plan`, from the options that the commands plan and submit share."""
    given = locals()
    from qlab.hardware.request import OPTIONS, kernel_to_measure

    X_train = read_angles(train, encoding)
    X_test = read_angles(test, encoding) if test else None
    if X_test is not None:
        if set(X_test) != set(X_train):
            raise ValueError(
                f"{train.name} has the columns {list(X_train)}, but the test has {list(X_test)}."
            )
        X_test = X_test[X_train.columns]
    kernel = kernel_to_measure(feature_map, X_train, method, reps=reps, entanglement=entanglement)
    kernel = kernel.replace(bandwidth=bandwidth * kernel.bandwidth)
    if gamma is not None:
        if not isinstance(kernel, qlab.ProjectedKernel):
            raise InputError("Only the projected kernel has a gamma.", {"method": "projected"})
        kernel = kernel.replace(gamma=gamma)
    options = {name: given[name] for name in (*OPTIONS, "backend", "reference") if name in given}
    return _with_service(account, circuit=kernel, X_train=X_train, X_test=X_test, **options)


@app.command()
@with_options(signature(_request).parameters.values())
def plan(**options: Any) -> None:
    """Show the layout, the jobs, the price and the cheapest way. Sends nothing."""
    typer.echo(qlab.hardware.plan(**_request(**options)))


@app.command()
@with_options(signature(_request).parameters.values())
def submit(
    folder: Folder, budget_seconds: Budget = None, quota_seconds: Quota = None, **options: Any
) -> None:
    """Send the jobs and return. Safe to run again: nothing is sent twice."""
    limits = {"budget_seconds": budget_seconds, "quota_seconds": quota_seconds}
    sent = qlab.hardware.submit(folder=folder, **limits, **_request(**options))
    typer.echo(f"{sent.plan}\n\n{sent}")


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
    from qlab._base.checks import require_not_an_input
    from qlab._base.storage import write_arrays

    path = folder.expanduser() / ("raw_matrices.npz" if raw else "matrices.npz")
    require_not_an_input(path, *(own for own in path.parent.glob("*") if own != path))
    result = qlab.hardware.collect(folder, wait=wait, mitigate=not raw, **_with_service(account))
    typer.echo(result)
    if not result.complete:
        raise typer.Exit(INCOMPLETE)
    names = ["raw_train", "raw_test"]
    if not raw:
        names += ["train", "test", "unrepaired_train", "diagonals"]
    matrices = {name: getattr(result, name) for name in names if hasattr(result, name)}
    write_arrays(path, 1, origin=result.plan.origin, calibration=result.plan.calibration, **matrices)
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

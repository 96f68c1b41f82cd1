"""Train a circuit's weights so that its kernel matches the labels, or lowers a loss of your own."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from qlab._base.checks import require_count, require_memory
from qlab._base.progress import progress
from qlab._base.workers import limited_blas
from qlab.quantum.descent import Descent, Objective
from qlab.quantum.diagnostics import centred
from qlab.quantum.gradients import Differentiable, Loss
from qlab.quantum.kernel import Kernel
from qlab.quantum.resolve import Description, resolve_kernel
from qlab.quantum.states import check_angles
from qlab.quantum.trainable import CircuitWeights, TrainableFidelityKernel, Weights

STEPS_A_BATCH = 10
LEAST_ALIGNMENT = 1e-12  # keeps its logarithm finite


def train_kernel(
    circuit: Description,
    weights: Weights,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    loss: Loss | None = None,
    steps: int = 50,
    initial: Any = None,
    bandwidth: float | None = None,
    batch_size: int = 1000,
    seed: int | None = 0,
) -> Any:
    """Train some of a circuit's parameters, the weights, and return the kernel on the others.

    By default, training raises the centred alignment of the exact kernel matrix with the labels. Any kernel
    that can be evaluated can be trained. State vectors and light cones give all derivatives in one reverse
    pass, while a matrix product state takes one more matrix for each weight.

    Parameters
    ----------
    circuit : QuantumCircuit, FidelityKernel or ProjectedKernel
        What to train. A circuit, or a file that holds one, stands for its `FidelityKernel`.
    weights : Parameter, ParameterVector, str, or a list of them
        The parameters to train, or their names: "w" names all of a ``ParameterVector("w", n)``.
    X : array-like of shape (rows, columns)
        The training rows, with a column for each parameter that is not a weight.
    y : array-like of shape (rows,)
        Classes of any kind. Numbers that are fractional or mostly distinct are a regression target.
        It is not used with `loss`.
    loss : callable, optional
        A function to minimise in place of the alignment. It takes the matrix of all rows, never that of a
        batch, and returns a value and that value's derivative by each entry.
    steps : int
        The number of gradients to take: a third by Adam, and the rest by L-BFGS, which starts again nearby
        when it reaches a local optimum. The best weights are kept.
    initial : float, array-like or dict, optional
        The first weights: one number for all, one each, or a dict such as ``{w: [...]}``. By default they
        are random, from 0 to 1.
    bandwidth : float, optional
        The factor on the data, which does not scale the weights. By default it is the kernel's own.
    batch_size : int
        A larger table is trained on samples of this many rows: one for Adam, and then a new one every ten
        steps. Rare classes are drawn more often.
    seed : int or None
        Fixes the first weights, the batches and the restarts, and the shots of a kernel without a seed.

    Returns
    -------
    FidelityKernel or ProjectedKernel
        A kernel of the kind and with the settings that were given. Its `weights_` are in the order of
        `weights`, and its `history_` holds the alignment, or your loss, at each step on that step's rows.

    Examples
    --------
    >>> from qiskit import QuantumCircuit
    >>> from qiskit.circuit import Parameter
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("w") * Parameter("x"), 0)
    >>> kernel = train_kernel(circuit, "w", [[0], [1], [2], [3]], ["even", "odd", "even", "odd"], initial=2.5)
    >>> kernel([[0]], [[1], [2]]).round(2).tolist()
    [[0.0, 1.0]]
    """
    require_count("steps", steps, 0)
    require_count("batch_size", batch_size, 2)
    if loss is not None and not callable(loss):
        raise ValueError(f"loss must be a function from the matrix to (value, gradient); got {loss!r}.")
    if isinstance(circuit, TrainableFidelityKernel):  # resolving it would bind its weights
        circuit = circuit._plain()
    kernel = resolve_kernel(circuit, columns=np.atleast_2d(X).shape[1])
    if not isinstance(kernel, Kernel):
        raise ValueError("The RBF kernel is classical, so it has no weights to train.")
    kernel = kernel.replace(
        bandwidth=kernel.bandwidth if bandwidth is None else bandwidth,
        seed=seed if kernel.seed is None else kernel.seed,
    )
    named = CircuitWeights(kernel.circuit, weights)
    random = np.random.default_rng(seed)
    values = named.in_order(random.random(len(named.parameters)) if initial is None else initial)
    rows = check_angles(X, len(named.data_positions))
    size = len(rows) if loss else min(batch_size, len(rows))
    labels = np.empty(0) if loss else _checked_labels(y, len(rows))
    model = Differentiable(kernel, named)
    require_memory(
        64 * size**2 + 2 * model.simulator.state_bytes(8 if model.simulator.projected else size),
        f"Training on {size:,} rows at a time on {kernel.circuit.num_qubits} qubits",
        "Use fewer rows, a smaller batch_size or fewer qubits.",
    )

    def next_batch() -> Objective:
        if loss:
            return partial(model.loss_and_gradient, partial(_checked_loss, loss), rows)
        batch = _draw_batch(labels, size, random)
        batch_loss = partial(alignment_loss, _ideal_kernel(labels[batch]))
        return partial(model.loss_and_gradient, batch_loss, rows[batch])

    steps_a_batch = steps if size == len(rows) else STEPS_A_BATCH
    with progress(None, "Training", steps) as bar, limited_blas():
        descent = Descent(values, random, bar.update)
        descent.explore(next_batch(), steps // 3)
        while left := steps - len(descent.losses):
            descent.refine(next_batch(), min(left, steps_a_batch))
    trained = kernel.replace(circuit=named.bind(descent.weights))
    trained.weights_ = descent.weights
    trained.history_ = np.array(descent.losses)
    if loss is None:
        trained.history_ = np.exp(-trained.history_)  # from `alignment_loss` back to the alignment
    return trained


def _draw_batch(labels: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """Rare classes are drawn more often, or a batch might hold none of them."""
    chances = np.ones(len(labels)) if labels.dtype == float else np.bincount(labels)[labels] ** -0.5
    return np.sort(random.choice(len(labels), size, replace=False, p=chances / chances.sum()))


def _checked_loss(loss: Loss, K: np.ndarray) -> tuple[float, np.ndarray]:
    result = loss(K.copy())
    if not isinstance(result, tuple | list) or [np.shape(part) for part in result] != [(), K.shape]:
        raise ValueError(f"loss must return a number and its gradient, a matrix of shape {K.shape}.")
    value, gradient = float(result[0]), np.asarray(result[1], dtype=float)
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        raise ValueError("loss returned NaN or infinity.")
    return value, (gradient + gradient.T) / 2  # an entry and its mirror image move together


def alignment_loss(ideal: np.ndarray, K: np.ndarray) -> tuple[float, np.ndarray]:
    """−log of the alignment with a centred matrix, and its gradient. The logarithm is steeper on plateaus."""
    own = centred(K)
    # np.vdot would wake BLAS threads, which then spin against ours.
    square = np.einsum("ij,ij", own, own)
    product = np.einsum("ij,ij", own, ideal)
    lengths = np.sqrt(square * np.einsum("ij,ij", ideal, ideal))
    if product <= LEAST_ALIGNMENT * lengths:
        return -np.log(LEAST_ALIGNMENT), np.zeros_like(K)
    return -np.log(product / lengths), own / square - ideal / product


def _ideal_kernel(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == float:
        return centred(np.outer(labels, labels))
    return centred(1.0 * (labels[:, None] == labels))


def _checked_labels(y: ArrayLike | None, rows: int) -> np.ndarray:
    """Whole-number codes for classes, or floats for regression."""
    if y is None:
        raise ValueError("Training needs the labels y or a loss.")
    labels = np.ravel(y)
    if labels.dtype.kind == "f":
        labels = np.where(np.isinf(labels), np.nan, labels)
    if len(labels) != rows:
        raise ValueError(f"X has {rows:,} rows, but y has {len(labels):,} labels.")
    codes, classes = pd.factorize(labels)
    if (codes < 0).any():
        raise ValueError(f"y has no label in row {codes.argmin()}. Drop such rows first.")
    if len(classes) < 2:
        raise ValueError("Training needs at least two classes in y.")
    mostly_distinct = len(classes) > max(20, rows / 2)
    is_amount = labels.dtype.kind in "fiu" and (mostly_distinct or (labels % 1).any())
    return labels.astype(float) if is_amount else codes

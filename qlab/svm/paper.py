"""The preprocessing, splits and results of "Quantum Computing Methods for Malware Detection".

Krátká and Gábris, arXiv 2510.06803.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, QuantileTransformer, StandardScaler

from qlab._base.checks import require_choice
from qlab._base.workers import check_stop
from qlab.quantum.resolve import RBFKernel
from qlab.svm.columns import ColumnEncoder

CLASSICAL_KERNELS = ("linear", "polynomial", "rbf", "sigmoid")
KERNELS = ("zz", "pauli", "zzphi", "z", *CLASSICAL_KERNELS)
PAPER_SIZES = ((500, 100), (1000, 200), (2000, 400), (4000, 800), (8000, 1600))
PAPER_QUBITS = (3, 4, 6, 7)
MEDIAN_CELLS = 2**20  # medians of all rows would take longer than the PCA of a set of images
ANGLE_RANGES = {"unit": 1.0, "pi": np.pi, "two_pi": 2 * np.pi}

# In thousandths. A row for each size and qubit count: the accuracy of each kernel, then its F1.
_TABLES = """
740 790 800 780 750 690 760 510   736 790 797 777 746 662 754 510
730 780 800 790 740 720 790 540   729 779 797 788 736 700 787 540
660 720 810 810 740 740 810 560   649 716 808 810 736 729 808 560
700 800 820 830 740 750 850 620   690 795 819 829 736 738 849 620
725 675 735 720 705 730 745 575   723 675 732 717 700 728 742 574
730 660 735 735 705 720 740 580   729 658 732 731 700 719 737 579
745 760 780 775 735 745 790 640   744 756 779 775 730 738 789 640
790 735 780 780 730 775 780 640   787 731 779 780 725 771 779 640
710 730 748 757 718 672 770 603   707 728 747 756 716 651 769 601
748 743 775 767 718 685 765 585   746 741 774 767 716 670 764 584
777 728 770 780 740 735 782 595   776 726 769 780 739 729 782 595
782 767 802 780 743 743 795 583   781 764 802 780 742 737 795 582
799 784 771 777 766 639 787 671   797 783 769 775 764 612 786 671
806 821 771 775 771 637 791 637   805 821 770 773 769 621 790 637
830 812 816 800 772 804 830 608   830 811 816 799 771 803 830 607
838 805 824 821 771 791 840 616   837 803 823 821 769 790 840 616
783 779 797 796 779 619 804 633   783 779 796 794 778 589 804 633
812 792 804 806 781 662 822 630   812 792 803 805 779 646 822 630
835 806 819 818 779 734 840 616   835 806 818 818 778 731 840 616
851 812 831 821 776 746 845 608   851 812 830 821 775 743 845 607
"""


@dataclass(eq=False, repr=False)
class ScaledPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Fills empty cells with their column's median, scales the columns, and keeps one component a qubit."""

    qubits: int
    scaling: str = "auto"

    def fit(self, X: np.ndarray, y: None = None) -> Self:
        self.fit_transform(X)
        return self

    def fit_transform(self, X: np.ndarray, y: None = None) -> np.ndarray:
        if self.qubits > min(X.shape):
            raise ValueError(
                f"{self.qubits} qubits need as many training rows and columns, and the data has "
                f"{len(X):,} and {X.shape[1]:,}. Set qubits to at most {min(X.shape)}."
            )
        sample = pd.DataFrame(X[:: X.size // MEDIAN_CELLS + 1], dtype=float)
        self.medians_ = sample.median().fillna(0).to_numpy()
        X = self._filled(X)
        if self.scaling == "none" or (self.scaling == "auto" and X.min() >= 0 and X.max() <= 1):
            self.scaler_ = FunctionTransformer()
        elif self.scaling == "standard":
            self.scaler_ = StandardScaler()
        else:
            self.scaler_ = QuantileTransformer(n_quantiles=min(100, len(X)), random_state=0)
        scaled = self.scaler_.fit_transform(X)
        self.pca_ = PCA(self.qubits, copy=False, random_state=0)
        self._n_features_out = self.qubits
        check_stop()
        return self.pca_.fit_transform(scaled)

    def transform(self, X: np.ndarray) -> np.ndarray:
        return self.pca_.transform(self.scaler_.transform(self._filled(X)))

    def _filled(self, X: np.ndarray) -> np.ndarray:
        """A copy in double precision. In single, the number of BLAS threads would change the sixth digit."""
        return np.where(np.isnan(X), self.medians_, X)


def paper_encoder(qubits: int, columns: str = "auto", components: str = "unit") -> Pipeline:
    """Scale any table's columns, keep one principal component a qubit, and scale those. It needs no labels.

    Parameters
    ----------
    qubits : int
        The number of principal components.
    columns : {"auto", "none", "standard", "quantile"}
        The scaling before PCA, which the paper does not name. "auto" ranks the columns unless all lie in
        [0, 1].
    components : {"unit", "pi", "two_pi", "standard"}
        The scaling after PCA: to [0, 1], [0, π] or [0, 2π], or to a mean of 0 and a variance of 1.

    Returns
    -------
    Pipeline
        A scikit-learn transformer.

    Examples
    --------
    >>> paper_encoder(2).fit_transform(np.random.default_rng(0).random((30, 5))).shape
    (30, 2)
    """
    require_choice("column scaling", columns, ("auto", "standard", "quantile", "none"))
    require_choice("component scaling", components, (*ANGLE_RANGES, "standard"))
    to_angles = (
        MinMaxScaler((0, ANGLE_RANGES[components])) if components in ANGLE_RANGES else StandardScaler()
    )
    return make_pipeline(ColumnEncoder(), ScaledPCA(qubits, columns), to_angles)


def classical_kernel(
    name: str, gamma: float, offset: float, X: np.ndarray, Y: np.ndarray | None = None
) -> np.ndarray:
    """The matrix of one of `SVC`'s four kernels. libsvm goes entry by entry, up to three times as slowly."""
    if name == "rbf":
        return RBFKernel(X.shape[1], np.sqrt(gamma))(X, Y)
    matrix = (gamma * X) @ (X if Y is None else Y).T
    matrix += offset
    if name == "sigmoid":
        np.tanh(matrix, out=matrix)
    elif name == "polynomial":
        for row in matrix:  # in place, since the matrix may fill the memory
            row *= row * row
    return matrix


def balanced_split(
    y: ArrayLike, train: int, test: int, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Positions of training and test rows, with equally many of each class in both. No row is drawn twice.

    Parameters
    ----------
    y : array-like
        The label of each row.
    train, test : int
        The numbers of rows to draw.
    seed : int
        Decides which rows are drawn.
    groups : ndarray, optional
        Rows of one group stay on one side. Pass `copy_groups(X)`, so that no test row was trained on.

    Examples
    --------
    >>> [len(rows) for rows in balanced_split([0, 1] * 10, 8, 4, seed=0)]
    [8, 4]
    """
    if pd.Series(y).nunique() < 2:
        raise ValueError("A balanced split needs two classes or more, and the labels have only one class.")
    return draw_split(y, train, test, seed, groups)


def draw_split(
    strata: ArrayLike, train: int, test: int, seed: int, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Equally many rows of each stratum on both sides. A regression has a single one."""
    codes, classes = pd.factorize(np.asarray(strata))  # by appearance, so that their names do not matter
    each, counts = ceil((train + test) / len(classes)), np.bincount(codes)
    if counts.min() < each:
        raise ValueError(
            f"A balanced split needs {each:,} rows of each class, and the smallest has {counts.min():,}."
        )
    random = np.random.default_rng(seed)

    def draw(rows: np.ndarray, count: int) -> np.ndarray:
        """`count` random rows, taken from each class in turn."""
        drawn = [random.permutation(rows[codes[rows] == code]) for code in range(len(classes))]
        in_turns = np.concatenate([len(classes) * np.arange(len(part)) + i for i, part in enumerate(drawn)])
        return np.concatenate(drawn)[np.argsort(in_turns)[:count]]

    if groups is None:
        sides = np.split(draw(np.arange(len(codes)), train + test), [train])
    else:
        held_out = _hold_out_groups(codes, groups, train, test, random)
        sides = [draw(np.flatnonzero(~held_out), train), draw(np.flatnonzero(held_out), test)]
    return random.permutation(sides[0]), random.permutation(sides[1])


def _hold_out_groups(
    codes: np.ndarray, groups: np.ndarray, train: int, test: int, random: np.random.Generator
) -> np.ndarray:
    """Whether each row is among the whole groups that hold the test's share of every class."""
    members = pd.factorize(groups)[0]
    sizes = np.zeros((members.max() + 1, codes.max() + 1), int)
    np.add.at(sizes, (members, codes), 1)
    for_train, for_test = train // sizes.shape[1], test // sizes.shape[1]
    spare, wanted = sizes.sum(axis=0) - for_train, sizes.sum(axis=0) * test // (train + test)
    held, chosen = np.zeros_like(spare), []
    for group in random.permutation(len(sizes)):
        if (held >= wanted).all():
            break
        if sizes[group][held < wanted].any() and (held + sizes[group] <= spare).all():
            held += sizes[group]
            chosen.append(group)
    if held.min() < for_test or not test <= held.sum() <= len(codes) - train:
        raise ValueError("A balanced split of this size would put copies of a row on both sides.")
    return np.isin(members, chosen)


def published_scores() -> pd.DataFrame:
    """The paper's Tables 1 and 2, with a row for each cell. The authors' code weights F1 by class.

    They come from the authors' corpus and one split, so they are for orientation, not for checking a run.
    """
    cells = [(*size, *rest) for size, *rest in itertools.product(PAPER_SIZES, PAPER_QUBITS, KERNELS)]
    frame = pd.DataFrame(cells, columns=["train", "test", "qubits", "kernel"])
    accuracy, f1 = np.array(_TABLES.split(), dtype=float).reshape(-1, 2, len(KERNELS)).swapaxes(0, 1) / 1000
    return frame.assign(accuracy=accuracy.ravel(), f1_weighted=f1.ravel())

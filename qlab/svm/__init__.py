"""Support vector machines on quantum kernels, for any labelled table."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "classifier": ["QuantumClassifier", "load", "make_classifier"],
        "columns": ["ColumnEncoder"],
        "encoding": ["TableEncoder"],
        "folds": ["copy_groups"],
        "measured": ["MeasuredClassifier"],
        "nystroem": ["LandmarkSVC", "choose_landmarks"],
        "paper": ["balanced_split", "paper_encoder", "published_scores"],
        "qsvm": ["QSVM"],
    },
)

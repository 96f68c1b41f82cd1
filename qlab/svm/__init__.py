"""Support vector machines on quantum kernels, for any labelled table."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"classifier": ["make_classifier"], "encoding": ["TableEncoder"], "qsvm": ["QSVM"]}
)

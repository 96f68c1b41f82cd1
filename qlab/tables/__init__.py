"""Tables as people save them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"calls": ["read_calls"], "labelled": ["LabelledTable", "read_table"]}
)

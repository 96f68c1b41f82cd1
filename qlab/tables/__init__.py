"""Tables as people save them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "batches": ["read_batches"],
        "calls": ["check_calls", "deduplicate", "read_calls"],
        "labelled": ["LabelledTable", "read_table"],
        "labels": ["giveaway_note", "giveaways", "require_positive", "single_column_accuracy"],
    },
)

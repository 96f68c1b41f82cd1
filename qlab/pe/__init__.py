"""From Windows executables, or pictures of them, to features. Samples are only ever read as bytes."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "corpus": ["Corpus", "feature_batches", "load_corpus", "read_pe", "score_files"],
        "features": ["full_image", "with_flags"],
        "generated": ["write_corpus"],
        "sources": ["is_corpus"],
    },
)

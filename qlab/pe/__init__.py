"""From Windows executables to features. Samples are only ever read as bytes."""

from qlab.pe.corpus import Corpus, read_pe
from qlab.pe.generated import write_corpus
from qlab.pe.named import is_corpus, load_corpus
from qlab.pe.scoring import score_files

__all__ = ["Corpus", "is_corpus", "load_corpus", "read_pe", "score_files", "write_corpus"]

import pytest

from qlab.pe import write_corpus
from qlab.pe.sources import Folder


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path / "corpus", 12)


@pytest.fixture
def opened(monkeypatch):
    """The names of the files whose content was asked for."""
    names, load = [], Folder.load

    def counted(self, handle, *arguments, **options):
        names.append(handle)
        return load(self, handle, *arguments, **options)

    monkeypatch.setattr(Folder, "load", counted)
    return names


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("QLAB_ZIP_PASSWORD", raising=False)
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path_factory.mktemp("cache")))

import pytest

from qlab.pe import reader, write_corpus


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path / "corpus", 12)


@pytest.fixture
def opened(monkeypatch):
    """The names of the files whose content was asked for."""
    names, run_tasks = [], reader.run_tasks

    def counted(function, batches, *arguments, **options):
        names.extend(file.name for batch in batches for file in batch)
        return run_tasks(function, batches, *arguments, **options)

    monkeypatch.setattr(reader, "run_tasks", counted)
    return names


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("QLAB_ZIP_PASSWORD", raising=False)
    monkeypatch.setenv("QLAB_CACHE", str(tmp_path_factory.mktemp("cache")))

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("qlab", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("qlab")
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["QLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("QLAB_DATA")
    if not folder:
        pytest.skip("needs the public data: set QLAB_DATA to its folder")
    return Path(folder)

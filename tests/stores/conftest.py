from contextlib import closing

import pytest
from support.stores import Web

from avgtasks.api.stores import any_store


@pytest.fixture
def open_uri():
    with any_store() as opener:
        yield opener


@pytest.fixture
def web():
    with closing(Web()) as server:
        yield server

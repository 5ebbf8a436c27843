import pytest
from support.registry import Shelf


@pytest.fixture
def shelf(client, name):
    return Shelf(client, name)

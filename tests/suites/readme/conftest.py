import pytest
from terminal import Terminal


@pytest.fixture
def terminal(tmp_path_factory):
    # A short name, since sockets lie in it.
    return Terminal(tmp_path_factory.mktemp("t"))

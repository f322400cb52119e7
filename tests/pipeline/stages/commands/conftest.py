import pytest

from fixtures.commands import RealCommands


@pytest.fixture(scope="session")
def really():
    """Really run a command of mlx-lm's, in one process for all the tests."""
    with RealCommands() as run:
        yield run

import asyncio

import pytest

from perdure.machine import conda_prefix


@pytest.fixture(scope="session")
def program():
    """Call it with a conda-forge package and the name of one of its programs, for that program's path."""
    return lambda package, name: str(asyncio.run(conda_prefix(package)) / "bin" / name)

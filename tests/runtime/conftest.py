from functools import cache

import pytest

from edgepack.hardware.catalogue import load_profile
from tests.runtime import programs


@pytest.fixture(scope="session")
def objects(tmp_path_factory):
    """From a board's name to the object files of the test kernels."""
    folder = tmp_path_factory.mktemp("kernels")
    return lambda board: [programs.kernel_object(load_profile(board).isa, folder)]


@pytest.fixture(scope="session")
def example_on(objects, tmp_path_factory):
    """From a board's name to `programs.example`, linked for it."""

    @cache
    def linked(board):
        return programs.linked(programs.example(objects(board)), board, tmp_path_factory.mktemp("example"))

    return linked

from functools import cache, partial

import pytest
from engine.runtime.exports import export
from engine.runtime.generators import export_generator

from autoq.quant.kernels.engine import engine


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Gives the export of one of the cases, by its name."""
    if engine() is None:
        pytest.skip("no engine")
    return cache(partial(export, tmp_path_factory.mktemp("exports")))


@pytest.fixture(scope="session")
def generator(tmp_path_factory):
    """Gives the export of one of the models that generate, by its name."""
    if engine() is None:
        pytest.skip("no engine")
    return cache(partial(export_generator, tmp_path_factory.mktemp("generators")))

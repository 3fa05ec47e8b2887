import pytest
from quant.native.engines import using

from autoq.engine.native.instruction_sets import INSTRUCTION_SETS


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def engine(request):
    with using(request.param) as library:
        yield library

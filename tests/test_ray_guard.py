import pytest

from orchestrator.cluster.startup import connect


def test_an_unmarked_test_cannot_start_ray():
    with pytest.raises(pytest.fail.Exception, match="starts Ray"), connect(1):
        pass

"""A pytest plugin that fails a test which starts Ray in its process without saying so."""

import os
import subprocess
from importlib.util import find_spec

import pytest

RAY_FOLDER = os.path.dirname(find_spec("ray").origin) + os.sep


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around the whole test, to cover fixtures of any scope."""
    start = subprocess.Popen.__init__

    def start_unless_ray(self, args, *more, **options):
        if RAY_FOLDER in str(args):
            pytest.fail("this test starts Ray; mark it with `pytest.mark.ray`")
        start(self, args, *more, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not (item.get_closest_marker("ray") or item.get_closest_marker("verify")):
            patch.setattr(subprocess.Popen, "__init__", start_unless_ray)
        return (yield)

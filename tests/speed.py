"""A pytest plugin that spares the tests work which proves nothing."""

import gc
import inspect
import sys

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-charts", action="store_true", help="draw a report's charts only in tests marked `charts`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # OpenEnv takes seconds to import gradio if it can, for a web page that we do not serve.
    sys.modules["gradio"] = None
    # RLlib calls inspect.stack(), which searches every module anew for each of xdist's frames that belongs to none.
    for caller in inspect.stack(0):
        if inspect.getmodule(caller.frame) is None:
            inspect.modulesbyfile[caller.filename] = ""
    gc.disable()  # imports make millions of objects, and hardly any garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    # What outlives a test is mostly imported code. Once frozen, it is not searched at each gc.collect() of a library's.
    gc.collect()
    gc.freeze()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # an earlier run may have taken every core, which the other worker needs
    with pytest.MonkeyPatch.context() as patch:
        if item.config.getoption("--no-charts") and not item.get_closest_marker("charts"):
            patch.setattr("orchestrator.report.charts.overview", lambda _: [])
            patch.setattr("orchestrator.report.charts.details", lambda _: [])
        return (yield)

import pytest
from ray.util import accelerators

from orchestrator.cluster import resources
from orchestrator.config.schema import Recipe

APPLE = [getattr(accelerators, name) for name in accelerators.__all__ if name.startswith("APPLE")]


@pytest.mark.parametrize(("chip", "gpus"), [*((chip, 0) for chip in (*APPLE, "M4-Pro")), ("H100", 1), ("M60", 1)])
def test_an_apple_chip_is_no_gpu_to_ask_for(monkeypatch, chip, gpus):
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 8.0, "GPU": 1.0, f"accelerator_type:{chip}": 1.0})
    monkeypatch.setattr("ray.nodes", lambda: [{"Resources": {"GPU": 1.0}}])
    monkeypatch.setattr(resources, "autoscaler_limits", dict)
    capacity, recipe = resources.read_capacity(), Recipe(env={"name": "x"})
    assert (capacity.most["GPU"], capacity.model_bundle(recipe).get("GPU", 0)) == (gpus, gpus)

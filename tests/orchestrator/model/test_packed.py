import os
import subprocess
import sys

import pytest
import torch

from orchestrator.backends.native.memory import learner_needs
from orchestrator.core.needs import Workload
from orchestrator.model import compiled
from orchestrator.model.devices import has_cpu_kernels
from orchestrator.model.kernels.frozen import has_room_to_pack
from orchestrator.model.kernels.packed import PackedLinear, fits_in_16_bits
from orchestrator.model.without_weights import policy_dimensions
from tests.support import toy_recipe

pytestmark = pytest.mark.skipif(not has_cpu_kernels(), reason="needs an x86 processor")


@pytest.mark.parametrize(
    ("stored", "scale", "halved"),
    [
        (torch.bfloat16, 0.1, True),
        (torch.float32, 0.1, False),
        (torch.bfloat16, 1e5, False),
        (torch.bfloat16, 1e-6, False),
    ],
)
def test_a_weight_is_halved_only_where_the_product_keeps_fp32s_precision(stored, scale, halved):
    torch.manual_seed(0)
    weight, bias, inputs = (
        (scale * torch.randn(48, 64)).to(stored).float(),
        scale * torch.randn(48),
        torch.randn(2, 5, 64),
    )
    expected = torch.nn.functional.linear(inputs.double(), weight.double(), bias.double())
    assert fits_in_16_bits(weight) == halved
    assert (PackedLinear(weight, bias)(inputs) - expected).abs().max() < 1e-6 * expected.abs().max()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (33, 7), (64, 1537), (20, 5000)])
def test_any_shape_is_multiplied_and_a_row_gets_the_same_bits_in_any_batch(columns, depth, threads):
    torch.manual_seed(0)
    weight, inputs, before = torch.randn(depth, columns).T, torch.randn(depth, 101).T, torch.get_num_threads()
    layer, expected = PackedLinear(weight), inputs.double() @ weight.double().T
    torch.set_num_threads(threads)
    try:
        whole = layer(inputs)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert (whole - expected).abs().max() < 3e-6 * expected.abs().max()
    for rows in (*range(10), 49):
        assert torch.equal(layer(inputs[:rows]), whole[:rows])


def test_many_small_terms_are_not_lost_after_a_large_one():
    inputs = torch.full((1, 50_000), 2e-8)
    inputs[0, 0] = 1
    assert PackedLinear(torch.ones(1, 50_000))(inputs).item() == pytest.approx(1.001, abs=5e-5)


def test_a_large_model_is_packed_where_memory_allows(monkeypatch):
    for gigabytes, packed in ((8, False), (64, True)):
        monkeypatch.setattr("orchestrator.model.kernels.frozen.total_memory", lambda size=gigabytes: size * 2**30)
        assert has_room_to_pack(300_000_000)
        assert has_room_to_pack(1_600_000_000) == packed


def test_the_plan_counts_the_packed_copies_of_the_blocks_and_of_the_output_layer_apart(tiny, tmp_path, monkeypatch):
    recipe = toy_recipe(tmp_path, tiny())
    size = policy_dimensions(recipe.policy)
    output_layer, held = size.vocabulary * size.width, []
    assert output_layer < size.in_blocks
    monkeypatch.setattr("orchestrator.model.kernels.frozen.total_memory", lambda: 0)
    for limit in (0, output_layer, size.in_blocks):
        monkeypatch.setattr("orchestrator.model.kernels.frozen._ALWAYS_PACKED", limit)
        held.append(learner_needs(recipe, size, Workload(9, 9, 0, 1, 4), on_gpu=False).weights)
    assert held[1] - held[0] == 2 * output_layer * size.stored_bits / 8
    assert held[2] - held[1] == 2 * size.in_blocks * size.stored_bits / 8


def test_the_panels_suit_the_processor_that_numba_is_told_to_compile_for():
    avx2 = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    code = f"import torch; from {PackedLinear.__module__} import PackedLinear as P; layer = P(torch.ones(40, 8))\n"
    code += "print(layer.panels.shape, layer(torch.ones(7, 8)).unique().tolist())"
    done = subprocess.run([sys.executable, "-c", code], env=avx2, capture_output=True, text=True, check=True)
    assert done.stdout == "(3, 8, 16) [8.0]\n"


@pytest.mark.parametrize("inputs", [torch.ones(2, 8).double(), torch.ones(4, 4)])
def test_inputs_of_another_type_or_width_are_refused(inputs):
    with pytest.raises(RuntimeError, match="cannot take"):
        PackedLinear(torch.ones(3, 8))(inputs)


def test_a_forked_child_can_multiply_after_its_parent_used_threads():
    layer, inputs, before = PackedLinear(torch.ones(32, 8)), torch.ones(2, 8), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        layer(inputs)
        if not (child := os.fork()):
            os._exit(int(layer(inputs).numpy().sum() != 512))
    finally:
        torch.set_num_threads(before)
    assert os.waitpid(child, 0)[1] == 0


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", lambda _: os.mkdir("/proc/none"))
    assert compiled.jit.kernel(lambda number: number + 1)(1) == 2

import os

import pytest
import torch

from orchestrator.model.devices import has_cpu_kernels
from orchestrator.model.kernels import compiled
from orchestrator.model.kernels.frozen import has_room_to_pack
from orchestrator.model.kernels.packed import PackedLinear, fits_in_16_bits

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
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 49):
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

"""FlexAttention as the learner calls it on a GPU. Dynamo traces it here too, but no Triton kernel is built or run."""

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator.model.attention import AttentionParams, additive_mask, masked_attention
from orchestrator.model.tree.attention import KeyStack, TreeAttention
from orchestrator.model.tree.flex import Flex
from orchestrator.model.tree.prefix_tree import PrefixTree, depth_first


@pytest.fixture
def flex(monkeypatch):
    """It takes every pass, and its `graphs` are those that were compiled."""

    def backend(graph, _):
        flex.graphs.append(graph)
        return lambda *args: graph(*args)

    flex, compile_ = Flex(), torch.compile
    flex.graphs, flex.wanted = [], True
    flex.suits = lambda *_: flex.wanted
    for module in ("attention", "tiles"):
        monkeypatch.setattr(f"orchestrator.model.tree.{module}.FLEX", flex)
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # no backward on a CPU
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    return flex


def attended(held, new):
    """The output and the gradients of a pass over two branches, after one that has been through the stack."""
    tree, generator, layer = PrefixTree(), torch.Generator().manual_seed(0), nn.Module()
    ends = [tree.insert((0,) * held + (branch,) * (new // 2))[-1] for branch in (1, 2)]
    subtree, stack, nodes = depth_first(tree, dict.fromkeys(ends, True)), KeyStack(held + new), np.arange(held + new)
    for name in ("keys", "values"):
        stack.get(layer, name, torch.empty(1, 2, 16)).normal_(generator=generator)
    inputs = [torch.randn(new, heads, 16, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    attend = TreeAttention(stack, subtree, nodes[:held], nodes[held:], torch.device("cpu"))
    output = attend(layer, *inputs, AttentionParams(0.25))
    return output, *torch.autograd.grad(output.square().sum(), inputs), stack.get(layer, "key gradient", inputs[1])


def assert_as_in_tiles(flex, held, new):
    found, flex.wanted = attended(held, new), False
    torch.testing.assert_close(found, attended(held, new), atol=1e-4, rtol=1e-4)
    flex.wanted = True


def test_passes_of_any_size_take_one_compilation_for_each_direction(flex):
    for held, new in ((0, 256), (256, 256), (400, 300), (600, 40), (896, 128), (255, 2)):
        assert_as_in_tiles(flex, held, new)
    assert (len(flex.graphs), len(flex.checked), flex.fault) == (2, 2, None)


@pytest.mark.parametrize(
    ("call", "fault"), [(1, "differ"), (2, "differ"), *((call, "no C compiler") for call in (1, 2, 3, 4))]
)
def test_tiles_take_over_from_a_kernel_that_is_wrong_or_fails(flex, caplog, call, fault):
    """Odd calls go forward, and even ones backward."""

    def attend(query, key, value, mask, options):
        calls.append(mask)
        if len(calls) == call and fault != "differ":
            raise RuntimeError("Triton found no C compiler")
        visible = mask.mask_mod(None, None, torch.arange(len(query))[:, None], torch.arange(len(key)))
        output = masked_attention(query, key, value, additive_mask(visible, query.dtype), options)
        return output * 1.1 if len(calls) == call else output

    flex.attend, calls = attend, []
    for _ in range(3):
        assert_as_in_tiles(flex, 100, 200)
    assert (fault in flex.fault, len(calls), caplog.text.count("FlexAttention failed")) == (True, call, 1)

import pytest
import torch

from orchestrator.learn.losses import entropy
from orchestrator.policy.head import Head


@pytest.mark.parametrize("temperature", [1.0, 0.01])
def test_scoring_tokens_alone_gives_what_whole_distributions_give(temperature):
    torch.manual_seed(0)
    head, hidden = Head(torch.nn.Linear(8, 50)), torch.randn(4, 8, requires_grad=True)
    rows, tokens, weights = torch.tensor([0, 1, 1, 1, 3]), torch.tensor([7, 2, 2, 9, 0]), torch.randn(5)
    whole, (picked, entropies) = (
        head.logprobs(hidden, None, temperature),
        head.of_tokens(hidden, rows, tokens, temperature),
    )
    found, expected = (torch.autograd.grad(one @ weights, hidden) for one in (picked, whole[rows, tokens]))
    torch.testing.assert_close(
        (picked, entropies, found), (whole[rows, tokens], entropy(whole), expected), atol=1e-4, rtol=1e-4
    )

"""DPO written against `Client`. The model learns to prefer the bare answer to a sum over a whole sentence.

python -m experiments.examples.own_dpo [MODEL] [STEPS]
"""

import sys
from collections.abc import Sequence
from functools import partial

from experiments.examples.own_grpo import TRAINING, held_out_score, prompts_for
from orchestrator import Client, Datum  # Before torch, so that idle threads go to sleep.

# isort: split
import torch
from torch import Tensor

BETA, PAIRS_PER_STEP = 0.1, 7


def pairs_for(client: Client, sums: list[tuple[int, int]]) -> list[Datum]:
    """Return the chosen reply to each sum, followed by the rejected one."""
    return [
        Datum(prompt, client.render_reply(reply))
        for (a, b), prompt in zip(sums, prompts_for(client, sums), strict=True)
        for reply in (f"{a + b}", f"The answer is {a + b}.")
    ]


def dpo_loss(reference: Tensor, data: Sequence[Datum], logprobs: list[Tensor]) -> Tensor:
    """Reward each chosen reply for having gained more log-probability since the start than its rejected one."""
    gains = torch.stack([row.sum() for row in logprobs]) - reference
    return -torch.nn.functional.logsigmoid(BETA * (gains[0::2] - gains[1::2])).mean()


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "10") -> None:
    """Train, and print the held-out score before and after."""
    with Client({"policy": {"model": model}}) as client:
        print(f"held-out score before: {held_out_score(client):.2f}")
        batches = [pairs_for(client, TRAINING[at : at + PAIRS_PER_STEP]) for at in range(0, 70, PAIRS_PER_STEP)]
        # The reference is the model before any update, so its log-probabilities are computed first.
        references = [torch.tensor([sum(row) for row in client.logprobs(batch)]) for batch in batches[: int(steps)]]
        for step in range(int(steps)):
            number = step % len(batches)
            metrics = client.forward_backward(batches[number], loss=partial(dpo_loss, references[number]))
            client.optim_step()
            print(f"step {step + 1}: loss {metrics['loss']:.3f}")
        print(f"held-out score after: {held_out_score(client):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

import random

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.sampling import Sampled
from orchestrator.credit.batch import Example
from orchestrator.learn.chunks import lay_out
from orchestrator.learn.learner import NativeLearner
from tests.support import load_model, plain_logprobs

TEMPERATURE = 0.8


@pytest.mark.parametrize("kl", [0.0, 0.1])
@pytest.mark.parametrize(("average", "loss_type"), [("token", "dapo"), ("sequence", "grpo")])
def test_loss_and_gradient_equal_trls(tiny, tmp_path, average, loss_type, kl):
    rng = random.Random(0)
    ours = load_model(tiny(), lora=None, temperature=TEMPERATURE)
    learner = NativeLearner(ours, AlgorithmConfig(average=average, kl=kl))
    reference, theirs = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    for weight in ours.trainable.values():
        weight.data *= 1.05
    theirs.load_state_dict(ours.network.state_dict())

    # Four episodes of two turns each. For TRL an episode is one row, whose middle is masked out.
    examples, prompts, advantages = [], [(5, 6, 7), (5, 6, 7), (5, 6, 8), (9, 9, 9)], [1.0, -0.7, 0.4, -1.5]
    ids, attended, trained = (torch.zeros(4, 12, dtype=torch.long) for _ in range(3))
    old, ref = torch.zeros(4, 12), torch.zeros(4, 12)
    for row, prompt in enumerate(prompts):
        completion = ()
        for between, length in (((), 1 + row), ((20, 21), 2)):
            completion += between
            turn = Sampled(prompt + completion, tuple(rng.randrange(3, 200) for _ in range(length)), ())
            # Far enough from the current policy for both clips to bite.
            drifted = tuple(value + rng.uniform(-0.5, 0.5) for value in plain_logprobs(theirs, turn, TEMPERATURE))
            examples.append(Example(Sampled(turn.prompt, turn.action, drifted), advantages[row], row))
            span = slice(len(completion), len(completion) + length)
            old[row, span], trained[row, span] = torch.tensor(drifted), 1
            ref[row, span] = torch.tensor(plain_logprobs(reference, turn, TEMPERATURE))
            completion += turn.action
        ids[row, : len(completion)], attended[row, : len(completion)] = torch.tensor(completion), 1

    stats = learner.accumulate_gradient(lay_out(examples, ours.path, average))

    config = GRPOConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        loss_type=loss_type,
        beta=kl,
        temperature=TEMPERATURE,
    )
    trainer = GRPOTrainer(
        theirs,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["x"]}),
        processing_class=AutoTokenizer.from_pretrained(tiny()),
    )
    inputs = {
        "prompt_ids": torch.tensor(prompts),
        "prompt_mask": torch.ones(4, 3, dtype=torch.long),
        "completion_ids": ids,
        "completion_mask": attended,
        "tool_mask": trained,
        "advantages": torch.tensor(advantages),
        "old_per_token_logps": old,
        "ref_per_token_logps": ref,
        "num_items_in_batch": trained.sum(),
    }
    loss = trainer.compute_loss(trainer.model.eval(), inputs)
    loss.backward()

    assert 0.2 < stats["clipped_share"] < 0.9
    assert stats["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, weight in theirs.named_parameters():
        assert weight.grad.norm() > 0
        torch.testing.assert_close(ours.trainable[name].grad, weight.grad, atol=1e-5, rtol=1e-3)

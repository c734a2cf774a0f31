import json
from pathlib import Path
from types import SimpleNamespace

import yaml

from orchestrator.commands.preflight import load_recipe
from orchestrator.config.schema import AlgorithmConfig, PolicyConfig

ROOT = Path(__file__).parents[1]
TOYS = ROOT / "tests" / "toy_envs.py"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The least that a learner can do, so that a test sees only what it sets.
PLAIN = {"optimizer": "adam", "warmup": 0, "credit": "episode", "scale": "batch", "explore": 0}


def plain_algorithm(**settings):
    return AlgorithmConfig(**PLAIN | {"max_grad_norm": 1.0} | settings)


def update(learner, data, lr):
    """A step of the training loop, on a learner that has no client around it."""
    from orchestrator.loop import trainer

    client = SimpleNamespace(
        forward_backward=lambda part: learner.forward_backward(part, learner._config.loss),
        optim_step=lambda lr: learner.optim_step(lr, learner._config.max_grad_norm),
    )
    return trainer.update(client, learner.prepare_data(data), lr)


def write_recipe(folder, model, env="Echo"):
    settings = {
        "steps": 3,
        "env": {"name": f"{TOYS}:{env}"},
        "policy": {"model": str(model), "max_new_tokens": 4},
        "algorithm": {"groups": 4, "group_size": 4, "lr": 0.01, **PLAIN},
        "cluster": {"env_workers": 0, "threads": 1},
        "eval": {"episodes": 4},
        "wandb": {"mode": "disabled"},
    }
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


def toy_recipe(folder, model, *overrides, env="Echo"):
    return load_recipe(write_recipe(folder, model, env), overrides)


def write_mlp_recipe(folder, env="Echo"):
    settings = {
        "steps": 8,
        "env": {"name": f"{TOYS}:{env}"},
        "policy": {"model": "mlp", "hidden": [8]},
        "algorithm": {"groups": 8, "group_size": 2, "lr": 0.03},
        "cluster": {"env_workers": 0},
        "eval": {"episodes": 16},
        "wandb": {"mode": "disabled"},
    }
    path = folder / "mlp.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


def mlp_recipe(folder, *overrides, env="Echo"):
    return load_recipe(write_mlp_recipe(folder, env), overrides)


def weights_of(run):
    from safetensors.torch import load_file

    return load_file(next((run / "model").glob("*.safetensors")))


def played(run):
    """What each step's episodes said and earned."""
    import pyarrow.parquet as pq

    columns = ["step", "group", "replica", "stage", "task_seed", "task_params", "turn", "action_ids", "action", "terms"]
    return pq.read_table(run / "episodes", columns=columns).to_pylist()


def assert_same_run(found, expected):
    import torch

    assert played(found) == played(expected)
    assert [row["step"] for row in rows(found / "metrics.jsonl")] == [
        r["step"] for r in rows(expected / "metrics.jsonl")
    ]
    torch.testing.assert_close(weights_of(found), weights_of(expected), atol=1e-4, rtol=0)


def stop_at(step):
    def on_step(record):
        if record["step"] == step:
            raise KeyboardInterrupt

    return on_step


def load_model(folder, *, shake=True, values=0, placement=None, **settings):
    """With `shake`, the adapter is not the identity, as after real updates."""
    import torch

    from orchestrator.model.policy_model import PolicyModel

    model = PolicyModel(PolicyConfig(model=str(folder), **{"max_new_tokens": 6} | settings), 0, placement, values)
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.trainable.items():
        if shake and "lora_B" in name:
            weight.data.copy_(torch.empty(weight.shape).normal_(std=0.05, generator=generator))
    return model


def chat_with(model, **settings):
    """A model under its renderer, for tests that ask in text."""
    from orchestrator.render.chat_engine import ChatEngine
    from orchestrator.sample.sampler import NativeSampler

    return ChatEngine(model.renderer, NativeSampler(model, **settings))


def finish(sampler, requests, arrivals=None):
    """`arrivals` is how many join in each pass."""
    waiting, ended = list(enumerate(requests)), {}
    while len(ended) < len(requests):
        count = arrivals or len(waiting)
        ended |= sampler.step(dict(waiting[:count]))
        del waiting[:count]
    return [ended[number] for number in range(len(requests))]


def plain_logprobs(network, completion, temperature=1.0):
    """An action's log-probabilities from ordinary forward passes, with none of our code."""
    import torch

    found = []
    for index, token in enumerate(completion.tokens):
        # A pass for each, since LongRoPE lets later tokens change earlier ones.
        with torch.no_grad():
            ids = torch.tensor([completion.prompt + completion.tokens[:index]], device=network.device)
            row = network(input_ids=ids, use_cache=False).logits[0, -1] / temperature
        allowed = list(completion.allowed[index]) if completion.allowed else slice(None)
        found.append(float(row[token] - row[allowed].logsumexp(0)))
    return found


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

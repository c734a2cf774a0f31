"""Check a recipe's loss and advantage, before anything loads."""

from orchestrator.backends.refusals import refuse
from orchestrator.config.schema import AlgorithmConfig, Recipe
from orchestrator.core.errors import RunError, UsageError
from orchestrator.credit.advantages import advantage_named


def check_method(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    if algorithm.name == "ppo":
        refuse(recipe, ("algorithm.advantage", "algorithm.refill"), "is for grpo; ppo compares with its critic")
    if algorithm.loss == "dr_grpo":
        refuse(recipe, ("algorithm.average",), "cannot apply to dr_grpo, which divides by policy.max_new_tokens")
    if "loss" in algorithm.own_functions:
        refuse(recipe, ("algorithm.clip",), "does not reach a loss of your own")
    if algorithm.splits > (episodes := algorithm.groups * algorithm.group_size):
        raise UsageError(f"algorithm.splits: a step has only {episodes} episodes to divide; set at most that")


def try_own_functions(algorithm: AlgorithmConfig) -> None:
    try:
        advantage_named(algorithm.advantage)([float(number % 2) for number in range(algorithm.group_size)])
        if "loss" in algorithm.own_functions:
            import torch

            from orchestrator.learn.losses import loss_named

            logprobs = torch.tensor([-0.5, -1.0, -2.0], requires_grad=True)
            loss_named(algorithm.loss).per_token(logprobs, logprobs.detach(), torch.tensor([1.0, 0, -1]), algorithm)
    except RunError as error:
        raise UsageError(str(error)) from None

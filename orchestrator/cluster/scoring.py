"""Find an environment's reward models, and run them in this process. On Ray, `RewardActor` runs them."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from envs.extended import RewardInput, Scorer
from orchestrator.config.schema import Recipe
from orchestrator.rollout.batcher import ContinuousBatcher
from orchestrator.rollout.env_factory import reward_models_of
from orchestrator.scoring.reward_models import Answer, Question, RewardModels, rewards_in

LINGER_S = 0.005


def reward_models(recipe: Recipe) -> RewardModels | None:
    """Return the reward models of the recipe's environment, not yet loaded, or None if it has none."""
    models = reward_models_of(recipe.env)
    return RewardModels(models, recipe.policy.trust_remote_code, recipe.cluster.deterministic) if models else None


def local_scorer(recipe: Recipe, *, exact: bool = False, device: str = "cpu") -> Scorer | None:
    """Load the environment's reward models into this process, and return a function that asks them.

    With `exact`, each text is scored alone, so that its reward does not depend on the rest of the batch.
    """
    models = reward_models(recipe)
    return _LocalScorer(replace(models, one_by_one=models.one_by_one or exact, device=device)) if models else None


class _LocalScorer:
    def __init__(self, models: RewardModels) -> None:
        self._models = models
        models.load()
        self._batchers = WeakKeyDictionary[asyncio.AbstractEventLoop, ContinuousBatcher[Question, Answer]]()

    def __reduce__(self) -> tuple[object, ...]:
        return _LocalScorer, (replace(self._models),)  # another process loads them again

    async def __call__(self, model: str, judged: list[RewardInput]) -> list[float]:
        loop = asyncio.get_running_loop()
        batcher = self._batchers.setdefault(loop, ContinuousBatcher(self._exchange, LINGER_S))
        return rewards_in(await batcher([(model, one) for one in judged]))

    async def _exchange(self, new: Mapping[int, list[Question]], cancelled: Collection[int]) -> dict[int, list[Answer]]:
        return self._models.exchange(new, cancelled)

"""Let a person play one episode, through the same worker that training uses."""

import signal
from collections.abc import Sequence
from contextlib import closing

from orchestrator.cli.terminal import as_text
from orchestrator.cluster.crew import open_crew
from orchestrator.config.fitting import with_whole_episodes
from orchestrator.config.schema import Recipe
from orchestrator.errors import RunError, UsageError, suggest
from orchestrator.learn.returns import plain_return
from orchestrator.rollout.agents import Agent
from orchestrator.rollout.env_factory import make_env
from orchestrator.rollout.episode import Turn
from orchestrator.rollout.messages import Reply, Sample
from orchestrator.rollout.replica import Replica
from orchestrator.tasks.source import make_task


def play_episode(recipe: Recipe, stage: str | None, index: int) -> None:
    with closing(make_env(recipe.env)) as env:
        known = [*env.stages, *env.suites]
    stage = stage or (recipe.curriculum.stages or known)[0]
    if stage not in known:
        raise UsageError(f"--stage: the environment has no stage {stage!r}; {suggest(stage, known)}")
    in_process = recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"env_workers": 0})})
    with open_crew(with_whole_episodes(in_process), with_model=False) as crew:
        try:
            [[episode]] = crew.workers.play([make_task(recipe.seed, stage, "train", index)], 1, _Person())
        except EOFError:
            print("\nStopped before the end.")
            return
    if episode.error:
        raise RunError(f"the environment failed:\n{episode.error}")
    _show_terms(episode.turns[-1])
    score = "no score" if episode.score is None else f"score {episode.score:.2f}"
    print(f"\nEnded ({episode.ending}): {score}, return {plain_return(episode, recipe.reward):.2f}")


class _Person(Agent):
    async def act(self, replicas: list[Replica], sample: Sample) -> list[Reply | None]:
        (replica,) = replicas
        if replica.turns:
            _show_terms(replica.turns[-1])
        else:
            print(as_text(replica.instructions))
        print(f"\n{as_text(replica.observation.text)}")
        choices = replica.observation.choices
        return [Reply(_choose(choices) if choices else _ask())]


def _choose(choices: Sequence[str]) -> str:
    print(as_text("  ".join(f"[{number}] {choice}" for number, choice in enumerate(choices, 1))))
    # A choice that is itself a number wins over the menu's number.
    accepted = {str(number): choice for number, choice in enumerate(choices, 1)}
    accepted |= {choice.casefold(): choice for choice in choices}
    while (typed := _ask()) not in choices:
        if typed.casefold() in accepted:
            return accepted[typed.casefold()]
        print(as_text(f"That is not a choice; {suggest(typed, choices)}"))
    return typed


def _ask() -> str:
    # While asyncio's handler is in place, Ctrl-C would wait for the line to end.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input("> ").strip()
    finally:
        signal.signal(signal.SIGINT, previous)


def _show_terms(turn: Turn) -> None:
    earned = [f"{name} {value:+g}" for name, value in (turn.terms | turn.costs).items() if value]
    print(as_text(f"{turn.action}: {', '.join(earned) or 'no reward'}"))

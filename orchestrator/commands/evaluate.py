"""Evaluate a policy by its name: `random`, `expert`, `constant:ACTION`, `model`, a run, a checkpoint or a URL."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from envs.data.stores import as_uri, shown
from orchestrator.backends.selection import backend_for
from orchestrator.cluster.deploy import deploy
from orchestrator.cluster.roles import SCRIPTED, Roles
from orchestrator.commands.preflight import check_pass_at, load_recipe
from orchestrator.commands.trained import find_trained
from orchestrator.config.reading import Source, name_of, read_recipe
from orchestrator.config.schema import (
    MLP,
    PAST,
    SELF,
    UNTRAINED,
    Recipe,
    is_url,
    names_a_run,
    with_only_samplers,
    with_whole_episodes,
)
from orchestrator.config.secrets import expand_references, redact
from orchestrator.config.trained_settings import with_trained_settings
from orchestrator.core import files
from orchestrator.core.errors import RunError, UsageError, located, suggest
from orchestrator.core.formats import FORMAT
from orchestrator.core.intervals import paired_difference
from orchestrator.core.progress import Progress
from orchestrator.loop.evaluation import Evaluation, evaluate_agent, evaluation_agent, held_out, training_agent
from orchestrator.loop.policies import Section, opponent_in, scripted_agent
from orchestrator.rollout.agents import ModelAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.jobs import Workers
from orchestrator.rollout.opponents import versus
from orchestrator.rollout.player import Agent
from orchestrator.runs.folder import RunFolder, claim_folder, only, open_run
from orchestrator.runs.pointers import Pointer
from orchestrator.runs.stored_models import opponent_model
from orchestrator.runs.stores import Location, fetched, staged
from orchestrator.runs.tokenizer import store_tokenizer, tokenizer_of_model, tokenizer_of_run
from orchestrator.runs.underway import underway

_NAMES = ("random", "expert", "constant:ACTION", "model")


def evaluate(
    source: Source,
    policy: str,
    overrides: Sequence[str] = (),
    *,
    against: str | None = None,
    out: Location | None = None,
) -> dict[str, Any]:
    """Score the policy on the recipe's held-out tasks, and return the result.

    `against` names a second policy to compare with on the same tasks. With `out`, the result and the episodes are also
    saved in that folder.
    """
    recipe = load_recipe(source, overrides, needs_model="model" in (policy, against))
    if not recipe.eval.episodes:
        raise UsageError(f"{name_of(source)}: eval.episodes is 0; add, for example, eval.episodes=64")
    if any(name and (names_a_run(name) or is_url(name)) for name in (policy, against)):
        check_pass_at(recipe)
    if against is not None:
        _check_comparable(recipe, against)

    def play(name: str, progress: Progress | None) -> Evaluation:
        with open_policy(recipe, name, overrides) as (workers, agent):
            return evaluate_agent(recipe, workers, agent, progress)

    names = {key: shown(name) for key, name in (("policy", policy), ("other_policy", against)) if name}
    names = redact(names, recipe.env.options)
    with _output(out, recipe) as folder, _progress_in(folder, recipe, names) as progress:
        ours = play(policy, progress)
        result = dict(ours.result)
        if against is not None:
            other = play(against, progress)
            result |= {"against": other.result} | paired_difference([(other.scores, ours.scores)])
        if folder:
            played = as_played(recipe, policy, overrides) or recipe
            _save(folder, played, names | result, ours, tokenizer_of(recipe, policy))
        return result


def as_played(recipe: Recipe, policy: str, overrides: Sequence[str]) -> Recipe | None:
    """Return the recipe with the settings that a trained language model takes from its run, or else None."""
    policy = recipe.start_from if policy == UNTRAINED and recipe.start_from else policy
    if not names_a_run(policy) or recipe.policy.model == MLP:
        return None
    with located(f"--policy {shown(policy)}"), fetched(_pointer(policy).run, only()) as path:
        trained = read_recipe(open_run(path).config).policy
    return None if trained.model == MLP else with_trained_settings(recipe, trained, overrides)


def tokenizer_of(recipe: Recipe, policy: str) -> Path | None:
    """Return the tokenizer of a policy that has been opened. Scripts and servers give no token ids, and have none."""
    if policy == UNTRAINED:
        return tokenizer_of_model(recipe.policy)
    return tokenizer_of_run(Pointer.parse(policy).run) if names_a_run(policy) else None


def _save(
    folder: RunFolder, recipe: Recipe, result: dict[str, Any], evaluation: Evaluation, tokenizer: Path | None
) -> None:
    """Write the result and the episodes. On a full disk, empty the folder again, since evaluations cannot resume."""
    try:
        files.write_json(folder.evaluation, {"format": FORMAT} | result)
        folder.begin(recipe, 0)
        folder.write_episodes(0, evaluation.groups)
        store_tokenizer(tokenizer, folder.path)
    except OSError as error:
        if error.errno not in files.NO_ROOM:
            raise
        for path in files.contents_of(folder.path):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise RunError(
            f"the disk of {folder.path} is full ({error.strerror}), so nothing is saved; free some space, and run the "
            f"same command again. The score was {result['score']}, and the return {result['return']}"
        ) from None


def _check_comparable(recipe: Recipe, against: str) -> None:
    """Check that `against` can be played and compared, before any time is spent on the first policy."""
    with opened_env(recipe.env) as env:
        if not any(env.for_stage(stage).scored for stage in recipe.eval.stages or ()):
            raise UsageError(f"--against: {env.display_name} has no score to compare by; give it a judge")
    is_known = against == UNTRAINED or is_url(against)
    if not (is_known or scripted_agent("--against", against, recipe, evaluation_agent(recipe), ())):
        with located(f"--against {shown(against)}"):
            if (pointer := _pointer(against)).at:
                pointer.find()


@contextmanager
def _output(out: Location | None, recipe: Recipe) -> Iterator[RunFolder | None]:
    if out is None:
        yield None
        return
    if Path(out).suffix.lower() in (".json", ".jsonl", ".csv", ".parquet"):
        raise UsageError(f"--out {shown(str(out))}: give a folder to hold the result and the episodes")
    if not as_uri(out) and RunFolder(Path(out).expanduser()).config.exists():
        raise UsageError(f"--out {out} is in use; give a new or empty folder")
    with staged(out) as local, claim_folder(local, recipe, resume=False) as folder:
        yield folder


def _progress_in(
    folder: RunFolder | None, recipe: Recipe, names: dict[str, str]
) -> AbstractContextManager[Progress | None]:
    """Keep the count of tasks in the output folder, if there is one. Each of the named policies plays every task."""
    if folder is None:
        return nullcontext()
    tasks = sum(map(len, held_out(recipe, recipe.eval.split).values()))
    return underway(folder.path, recipe, names.get("policy", ""), tasks * len(names))


@contextmanager
def open_policy(
    recipe: Recipe, policy: str | Agent, overrides: Sequence[str] = (), *, sampling: bool = False, seat: str = ""
) -> Iterator[tuple[Workers, Agent]]:
    """Start workers for the named policy, and yield them with the agent that plays it against any opponent.

    The agent uses the recipe's evaluation settings, or its training settings if `sampling` is set. `overrides` take
    precedence over a trained run's own settings. `seat` names a player that the policy always plays.
    """
    section: Section = "env" if sampling else "eval"
    name = getattr(recipe, section).opponent
    if name == PAST:
        raise UsageError("env.opponent: the `past` weights exist only in training; set self, or name a policy")
    if name == UNTRAINED:
        recipe = backend_for(recipe).resolve_model(recipe)
    opponent, model = opponent_in(section, recipe), name and opponent_model(name, recipe)
    stages = (recipe.curriculum.stages if sampling else recipe.eval.stages) or ()
    like = training_agent if sampling else evaluation_agent
    script = policy if isinstance(policy, Agent) else scripted_agent("--policy", policy, recipe, like(recipe), stages)
    recipe = recipe.changed(env={"opponent": SELF})  # No pool of past weights is needed.
    if not script:
        recipe, roles = _with_model(recipe, str(policy), overrides)
        if opponent:
            roles = backend_for(recipe).with_opponents(recipe, roles, {name: model} if model else {})
    elif opponent and model:  # The only model that plays takes the place of the policy's.
        recipe, roles = _with_model(recipe, expand_references(name), ())
        opponent = replace(opponent, agent=replace(cast(ModelAgent, opponent.agent), opponent=""))
    else:
        roles = SCRIPTED
    with deploy(with_only_samplers(with_whole_episodes(recipe)), roles) as deployed:
        yield deployed.workers, versus(opponent, script or like(recipe), every_seat=not sampling, seat=seat)


def _with_model(recipe: Recipe, policy: str, overrides: Sequence[str]) -> tuple[Recipe, Roles]:
    """Return the recipe and the roles that play `model` or a run."""
    policy = recipe.start_from if policy == UNTRAINED and recipe.start_from else policy
    if policy == UNTRAINED:
        return recipe, backend_for(recipe).playing_roles(recipe)
    with located(f"--policy {shown(policy)}"):
        _pointer(policy)
        trained = find_trained(policy, recipe.policy.trust_remote_code)
    return backend_for(trained.recipe).with_trained(recipe, trained.recipe.policy, trained.model, overrides)


def _pointer(policy: str) -> Pointer:
    if not (pointer := Pointer.parse(policy)).may_be_a_run:
        raise UsageError(f"neither a run folder, a URL nor a known policy; {suggest(policy, _NAMES)}")
    return pointer

"""A stored episode ranks as it did when it was played."""

import pyarrow.parquet as pq
import pytest

from envs import Env, Observation, Step
from orchestrator import UsageError
from orchestrator.commands.collect import collect
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.rescore import _Tally
from orchestrator.core.episodes import Rank
from orchestrator.loop.scripts import read_scripts
from orchestrator.report.examples import example_episodes
from orchestrator.runs.episode_table import from_parquet
from orchestrator.runs.folder import open_run
from rewards import Kind


class Farm(Env):
    """Waiting gets a shaping reward on every turn, and stopping ends the episode with `prize`."""

    terms = {"done": Kind.BASE, "busy": Kind.SHAPING}

    def __init__(self, prize=1):
        self.prize = prize

    def reset(self, task):
        return Observation("Go on?", choices=("wait", "stop"))

    def step(self, action):
        if action == "stop":
            return Step(done=True, terms={"done": self.prize}, score=1)
        return Step(self.reset(None), terms={"busy": 5})

    def expert(self):
        return "stop"


def collected(out, policy, **options):
    env = {"name": f"{__file__}:Farm", "options": options, "max_turns": 2}
    settings = {"env": env, "cluster": {"env_workers": 0}, "warm_start": {"data": str(out)}}
    collect(recipe := load_recipe(settings, needs_model=False), policy, 24, out)
    return recipe


def test_a_cut_off_that_farmed_shaping_is_not_imitated_and_ranks_last(tmp_path):
    recipe, run = collected(tmp_path, "random"), open_run(tmp_path)
    assert {script[-1].request.demonstration for script in read_scripts(recipe)} == {"stop"}
    best, worst = (one["episode"] for one in example_episodes(run, recipe).values())
    assert (best.rank, worst.rank, worst.terms) == (Rank.FINISHED, Rank.CUT_OFF, {"busy": 10})
    assert _Tally(recipe.reward).add([best, worst]).tolist() == [[0, 1], [-1, 0]]


def test_a_file_without_the_column_counts_any_term(tmp_path):
    collected(tmp_path, "constant:wait")
    [file] = open_run(tmp_path).episode_files()
    assert {one.rank for [one] in from_parquet(file)} == {Rank.CUT_OFF}
    pq.write_table(pq.read_table(file).drop_columns("graded"), file)
    assert {one.rank for [one] in from_parquet(file)} == {Rank.FINISHED}


def test_episodes_without_any_reward_are_imitated_only_if_the_expert_played_them(tmp_path):
    assert len(read_scripts(collected(tmp_path / "expert", "expert", prize=0))) == 24
    with pytest.raises(UsageError, match="none is worth imitating"):
        read_scripts(collected(tmp_path / "other", "constant:stop", prize=0))

"""Several players: what each sees and is given, and how each is compared."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from orchestrator import evaluate
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Ending, Rank, is_tied
from orchestrator.core.errors import UsageError
from orchestrator.core.sampling import Completion
from orchestrator.credit.gae import gae_credit
from orchestrator.credit.grpo import grpo_credit
from orchestrator.credit.objective import Objective
from orchestrator.credit.returns import composed_return, training_rewards
from orchestrator.monitor.records import Packer
from orchestrator.rollout.agents import ConstantAgent, RandomAgent
from orchestrator.rollout.opponents import POOL_SIZE, Opponent, past_opponent, past_pool, versus
from orchestrator.rollout.worker import local_workers
from orchestrator.runs.episode_table import from_parquet, to_parquet
from orchestrator.tasks.source import make_task
from tests.support import ROOT, TOYS

GAMES = ROOT / "tests" / "games.py"


def recipe_of(name, *overrides, **options):
    return load_recipe({"env": {"name": f"{GAMES}:{name}", "options": options}}, overrides, needs_model=False)


def play(recipe, agent=None, size=1, tasks=1, stage="default"):
    with closing(local_workers(recipe)) as workers:
        return workers.play([make_task(0, stage, "train", n) for n in range(tasks)], size, agent or RandomAgent(0))


def test_each_player_has_its_own_turns_rewards_and_score():
    recipe = recipe_of("Cards")
    [[ann, bob, cy]] = play(recipe)
    assert [(one.player, one.score, one.instructions) for one in (ann, bob, cy)] == [
        ("ann", 0.1, "secret rules of ann"),
        ("bob", 0.2, "secret rules of bob"),
        ("cy", 0.3, "secret rules of cy"),
    ]
    assert [(turn.move, turn.terms) for turn in bob.turns] == [(1, {"fee": -1}), (4, {"fee": -1, "won": 2})]
    assert [turn.terms for turn in cy.turns] == [{"fee": -1.5}, {"fee": -1, "won": 3}]
    for one in (ann, bob, cy):  # Potentials move reward between a player's turns, and add none.
        rewards = training_rewards(one, recipe.reward, 1.0)
        assert rewards[0] != sum(one.turns[0].terms.values())
        assert sum(rewards) == pytest.approx(sum(one.terms.values()))


@pytest.mark.parametrize("opponent", [None, Opponent("constant:red", ConstantAgent("red"))])
def test_games_are_stored_whole_even_with_a_player_that_never_moved(tmp_path, opponent):
    recipe = recipe_of("Cards", turns=2)
    groups = play(recipe, versus(opponent, RandomAgent(0)), size=2, tasks=3)
    cy = groups[2][-1]
    assert (cy.player, cy.turns, cy.score, composed_return(cy, recipe.reward)) == ("cy", (), 0.3, 2.5)
    (tmp_path / "one.parquet").write_bytes(to_parquet(1, [group.rows for group in Packer(recipe.reward)(groups)]))
    assert from_parquet(tmp_path / "one.parquet") == groups


def test_against_an_opponent_a_group_has_one_seat_and_the_tasks_take_each_in_turn():
    groups = play(recipe_of("Duel"), versus(Opponent("low", ConstantAgent("1")), ConstantAgent("8")), size=2, tasks=3)
    assert [[one.player for one in group] for group in groups] == [["white"] * 2, ["black"] * 2, ["white"] * 2]
    for one in (one for group in groups for one in group):
        [other] = one.opponents
        assert (one.turns[0].action, one.score, other.turns[0].action, other.played_by) == ("8", 1, "1", "low")


@pytest.mark.parametrize("credit", [grpo_credit, gae_credit])
def test_a_player_is_compared_only_with_itself(credit):
    def advantages(recipe):
        sampled = [
            replace(
                one, turns=tuple(replace(t, completion=Completion((1,), (2,), (0,), values=(0,))) for t in one.turns)
            )
            for one in play(recipe, size=4)[0]
        ]
        return [one.advantages for one in credit([sampled], AlgorithmConfig(), Objective(recipe.reward)).data]

    # Each seat always gets the same return, although the seats differ.
    assert advantages(cards := recipe_of("Cards")) == pytest.approx([0] * 24)
    assert is_tied(Packer(cards.reward)(play(cards, size=4))[0])
    assert any(advantages(recipe_of("Duel")))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Duel", {"second": "blak"}, "the player 'blak' is not declared in `players`; did you mean"),
        ("Duel", {"second": None}, "must name its `player`, one of white, black"),
        ("Duel", {"last": {"player_scores": {"white": 1}}}, "score from 0 to 1 for black in `player_scores`"),
        ("Duel", {"last": {"player_scores": {"white": 1, "black": 2}}}, "black's score is 2.0"),
        ("Duel", {"last": {"player_scores": {}, "score": 1}}, "`score` does not say whose it is"),
        ("Duel", {"last": {"player_terms": {"grey": {"payoff": 1}}}}, "the player 'grey' is not declared"),
        ("Duel", {"last": {"player_terms": {"white": {"prize": 1}}}}, "term 'prize' is not declared"),
        ("Duel", {"last": {"player_terms": {"white": 1}}}, "terms must map names to numbers"),
        ("Cards", {"crash_at": 2}, "In the turn of bob:"),
        ("Debate", {"fault": "grey"}, "there is no player 'grey' here; `players` has white, black"),
        ("Debate", {"fault": "shared"}, "must call llm.for_player(NAME)"),
        ("Debate", {"fault": "terms"}, "give `player_terms`"),
    ],
)
def test_a_fault_fails_the_game_for_every_player_and_says_why(name, options, message):
    [group] = play(recipe_of(name, **options))
    assert len(group) > 1
    assert all(message in one.error and one.score == 0 and one.rank is Rank.FAILED for one in group)


def test_the_limit_counts_all_turns_and_stalling_until_it_ranks_last_for_everyone():
    [group] = play(recipe_of("Cards", "env.max_turns=4"))
    assert [len(one.turns) for one in group] == [2, 1, 1]
    assert {(one.ending, one.rank) for one in group} == {(Ending.MAX_TURNS, Rank.CUT_OFF)}


def test_a_mix_holds_games_beside_environments_of_one_player():
    members = {"cards": {"name": f"{GAMES}:Cards"}, "own": {"name": f"{GAMES}:OwnPlayers"}}
    recipe = load_recipe({"env": {"name": "mix", "options": {"envs": members}}}, needs_model=False)
    agent = versus(Opponent("random", RandomAgent(1)), RandomAgent(0))
    _, [bob] = play(recipe, agent, tasks=2, stage="cards")
    assert (bob.instructions, bob.terms) == ("secret rules of bob", {"cards/fee": -2, "cards/won": 2})
    _, [alone] = play(recipe, agent, tasks=2, stage="own")
    assert (alone.player, alone.opponents, alone.score, alone.turns[0].move) == ("", (), 1, None)


def test_the_pool_is_bounded_spans_the_run_and_never_needs_weights_that_it_dropped():
    held = set()
    for done in range(300):
        pool = past_pool(done)
        assert set(pool) <= held | {done}
        assert pool[0] == 0
        assert done - pool[-1] <= done / 4
        assert min(done + 1, POOL_SIZE // 2) <= len(pool) <= POOL_SIZE
        assert past_opponent(0, done) in pool
        held = set(pool)
    assert len({past_opponent(0, done) for done in range(64, 120)}) > POOL_SIZE // 2


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Duel", ["eval.opponent=self"], "eval.opponent: .*self-play says nothing"),
        ("Duel", ["algorithm.name=trl"], "algorithm.name: Duel has several players"),
        ("Duel", ["policy.model=mlp"], "policy.model: Duel has several players"),
        ("Duel", ["env.opponent=past", "cluster.engine=vllm"], "env.opponent: vLLM"),
        ("Duel", ["env.opponent=past", "cluster.shard=fsdp", "cluster.samplers=1"], "env.opponent: sharded"),
        ("Staged", [], "curriculum.stages: .*says nothing in self-play"),
        ("Duel", [f"env.name={TOYS}:Echo", "env.opponent=past"], "env.opponent: Echo has only one player"),
        ("OwnPlayers", ["eval.opponent=random"], "eval.opponent: OwnPlayers has only one player"),
    ],
)
def test_what_cannot_work_is_refused_by_name(name, overrides, message):
    with pytest.raises(UsageError, match=message):
        recipe_of(name, *overrides)


def test_the_audit_tries_every_seat_and_names_the_one_that_is_rewarded_for_losing(cli, tmp_path):
    (recipe := tmp_path / "duel.yaml").write_text(json.dumps({"env": {"name": f"{GAMES}:Duel"}}))
    status, out, _ = cli("audit", recipe, "--seconds", 0.5, "--json", "env.options.backwards=black")
    result = json.loads(out)
    assert status == 1
    assert [(one["code"], one["player"]) for one in result["findings"]] == [("REWARD_MISRANKS", "black")]
    assert {row["player"] for row in result["stages"]["default"]["policies"]} == {"white", "black"}


def test_a_failure_in_an_opponents_turn_has_no_held_out_score_but_is_no_escape_in_training():
    settings = {"env": {"name": f"{GAMES}:Cards", "options": {"crash_at": 2}, "max_failure_share": 1}}
    result = evaluate(settings, "random", ["eval.episodes=2", "cluster.env_workers=0"])
    assert {name: one["score"] for name, one in result["players"].items()} == {"ann": None, "bob": 0, "cy": None}
    assert (result["failures"], result["opponent_failures"], result["unscored"]) == (6, 4, 4)
    agent = versus(Opponent("random", RandomAgent(1)), RandomAgent(0))
    [ann], [bob] = play(recipe_of("Cards", crash_at=2), agent, tasks=2)
    assert (ann.ending, ann.rank, ann.score, bob.ending) == (Ending.OPPONENT_FAILED, Rank.FAILED, 0, Ending.ERROR)
    assert "name another env.opponent" in ann.error

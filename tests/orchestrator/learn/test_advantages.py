from statistics import stdev

import pytest

from envs import Task
from orchestrator.config.schema import AlgorithmConfig, RewardConfig
from orchestrator.learn.advantages import build_batch
from orchestrator.learn.returns import plain_return, training_rewards
from orchestrator.rollout.episode import Ending, Episode, Turn
from orchestrator.rollout.messages import Sampled


def episode(*rewards, prompts=None, potentials=None, ending=Ending.DONE, error=None):
    turns = tuple(
        Turn(
            observation="",
            action="",
            sampled=Sampled(prompts[index] if prompts else (index,), (1,), (-1.0,)),
            cut_off=False,
            terms={"r": reward},
            costs={},
            metrics={},
            potential=potentials[index] if potentials else 0.0,
        )
        for index, reward in enumerate(rewards)
    )
    return Episode(task=Task(0), replica=0, instructions="", turns=turns, ending=ending, score=0, error=error)


def advantages(*groups, reward=None, **settings):
    batch = build_batch(groups, AlgorithmConfig(**{"scale": "none"} | settings), reward or RewardConfig())
    return [example.advantage for example in batch.examples]


@pytest.mark.parametrize("credit", ["episode", "turn"])
@pytest.mark.parametrize("scale", ["batch", "group", "success", "none"])
def test_ties_give_exactly_zero_and_are_counted(credit, scale):
    groups = [[episode(0.35)] * 8, [episode(0.1 + 0.2), episode(0.3)], [episode(1), episode(0)], [episode(4)]]
    batch = build_batch(groups, AlgorithmConfig(credit=credit, scale=scale), RewardConfig())
    assert [example.advantage == 0 for example in batch.examples] == [True] * 10 + [False, False, True]
    assert batch.tied_share == 0.75
    assert advantages(groups[0], credit=credit, scale=scale) == [0.0] * 8


def test_episode_credit_gives_every_turn_the_centred_discounted_return():
    assert advantages([episode(1, 4), episode(1)], gamma=0.5) == [1, 1, -1]


def test_turn_credit_compares_equal_prompts_and_a_lone_turn_with_the_others():
    a, b = [(1,), (2,)], [(1,), (3,)]
    group = [episode(1, 1, prompts=a), episode(1, 0, prompts=a), episode(-2, 5, prompts=b)]
    assert advantages(group, credit="turn", gamma=0) == pytest.approx([1, 0.5, 1, -0.5, -2, 4.5])
    assert advantages(group, credit="turn", gamma=1)[::2] == pytest.approx([0, -1, 1])


def test_a_turn_that_no_other_replica_reached_gets_no_credit():
    assert advantages([episode(0, 9), episode(0)], credit="turn", gamma=0) == [0, 0, 0]


def test_batch_scaling_keeps_the_groups_proportions_and_group_scaling_does_not():
    groups = [episode(1), episode(0)], [episode(10), episode(0)]
    by_batch = advantages(*groups, scale="batch")
    assert by_batch[2] == pytest.approx(10 * by_batch[0])
    assert stdev(by_batch) == pytest.approx(1, abs=1e-3)
    assert advantages(*groups, scale="group") == pytest.approx([0.7071, -0.7071] * 2, abs=1e-3)


def test_a_failed_episode_is_left_out_rather_than_read_as_zero():
    assert advantages([episode(3), episode(1), episode(0, ending=Ending.ERROR, error="boom")]) == [1, -1]


def test_returns_do_not_depend_on_the_length_of_observations():
    def with_observations_of(length):
        prompts = [(1,), (1,) * length]
        return advantages([episode(0, 1, prompts=prompts), episode(0, 0, prompts=prompts)], credit="turn", gamma=0.5)

    assert with_observations_of(2) == with_observations_of(500) == [0.25, 0.5, -0.25, -0.5]


def test_weights_and_clipping_apply_once_and_the_logged_return_is_plain():
    reward = RewardConfig(weights={"r": 3, "potential": 2}, clip=4)
    played = episode(1, 2, potentials=[5, 7])
    assert training_rewards(played, reward, 1.0) == [3 + 10, 4 - 10]
    assert plain_return(played, reward) == 9


def test_only_a_finished_episode_gives_its_potential_back():
    assert training_rewards(episode(0, potentials=[1], ending=Ending.MAX_TURNS), RewardConfig(), 0.5) == [0.5]


def test_success_scaling_divides_by_the_success_rate():
    rare, common = [episode(5)] + [episode(0)] * 9, [episode(0)] + [episode(5)] * 9
    assert advantages(rare, scale="success") == pytest.approx([9] + [-1] * 9, abs=0.01)
    assert advantages(common, scale="success") == pytest.approx([-1] + [1 / 9] * 9, abs=0.01)

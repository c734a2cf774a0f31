"""What changes over the steps of a run under the default scale: exploration, running averages and Muon's steps."""

import pytest
import torch

from orchestrator import StopRun
from orchestrator.commands.train import train
from orchestrator.config.schema import AlgorithmConfig
from orchestrator.credit.running import Running
from orchestrator.learn.muon import Muon
from orchestrator.learn.schedule import exploration_left
from orchestrator.runs.folder import RunFolder
from tests.support import rows, toy_recipe


@pytest.mark.parametrize(("steps", "last_full", "first_without"), [(100, 28, 56), (400, 56, 111), (20, 11, 21)])
def test_exploration_fades_only_under_the_running_scale(steps, last_full, first_without):
    left = [exploration_left(AlgorithmConfig(scale="running"), step, steps) for step in range(1, first_without + 1)]
    fading = left[last_full - 1 :]
    assert (set(left[:last_full]), fading[-1]) == ({1}, 0)
    assert fading == sorted(set(fading), reverse=True)
    assert exploration_left(AlgorithmConfig(scale="batch"), first_without, steps) == 1


def test_the_fading_reaches_the_gradient(tmp_path, tiny, monkeypatch):
    """All rewards are 0, so the gradient is that of exploration alone."""
    settings = "steps=1", "eval.episodes=0", "reward.weights.right=0", "algorithm={scale: running, explore: 0.5}"
    norms = []
    for left in (1.0, 0.5):
        monkeypatch.setattr("orchestrator.loop.trainer.exploration_left", lambda *_, left=left: left)
        train(toy_recipe(tmp_path, tiny(), *settings), tmp_path / str(left))
        norms.append(rows(tmp_path / str(left) / "metrics.jsonl")[0]["grad_norm"])
    assert 0 < norms[1] < 0.75 * norms[0]


def test_a_running_average_forgets_old_batches():
    averages = {}
    for value in [10.0] * 500 + [1.0] * 500:
        running = Running(averages)
        mean, averages = running.mean("spread", value), running.updated
    assert mean == pytest.approx(1, abs=0.1)


def test_a_huge_gradient_makes_a_muon_step_only_three_times_as_long():
    weight, moves = torch.zeros(4, 4, requires_grad=True), []
    optimizer = Muon([weight])
    optimizer.param_groups[0] |= {"lr": 1.0, "proportional": True}
    for size in [1.0] * 30 + [1e4]:
        before, weight.grad = weight.detach().clone(), size * torch.eye(4)
        optimizer.step()
        moves.append(float((weight.detach() - before).norm()))
    assert moves[-1] == pytest.approx(3 * moves[0], rel=1e-3)


def test_extending_a_run_does_not_bring_exploration_back(tmp_path, tiny):
    settings, pulls = ("eval.episodes=0", "algorithm={scale: running, explore: 0.5}"), []

    def on_step(record):
        if record["step"] == 4:
            raise StopRun

    for steps in (3, 8):
        train(toy_recipe(tmp_path, tiny(), *settings, f"steps={steps}"), tmp_path / "run", resume=True, on_step=on_step)
        pulls.append(RunFolder(tmp_path / "run").checkpoints.latest().state["objective"]["pull"])
    assert pulls[1] <= pulls[0] < 1

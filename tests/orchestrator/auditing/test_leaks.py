from contextlib import closing

import pytest

from orchestrator.auditing.replay import irreproducible
from orchestrator.auditing.tester import PolicyTester
from orchestrator.config.schema import Recipe
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task
from tests.support import ROOT


@pytest.mark.parametrize("name", ["LeaksThroughItsClass", "RemembersItsLastTask", "Unseeded", "SeededByHash"])
def test_a_leak_is_told_from_chance_even_where_the_audits_own_play_never_met_it(name):
    recipe, trials = Recipe(env={"name": f"{ROOT / 'tests' / 'flawed_envs.py'}:{name}"}), []
    for index in range(4):
        with closing(local_workers(recipe)) as workers:
            trials += PolicyTester(workers, recipe).play("expert", [make_task(0, "default", "train", index)])
    (finding,) = irreproducible(recipe, trials)
    assert ("State leaks from one episode into the next" in finding.detail) == (
        name not in ("Unseeded", "SeededByHash")
    )


def test_code_in_a_script_or_notebook_is_said_to_be_unchecked():
    (finding,) = irreproducible(Recipe(env={"name": "__main__:Mine"}), [])
    assert (finding.code, finding.level) == ("UNCHECKED", "warning")

from orchestrator.cluster.models import _by_position
from orchestrator.learn.contract import LanguageLearner


def test_keyword_arguments_reach_an_actor_in_their_places():
    assert _by_position(LanguageLearner.optim_step, (0.1,), {"max_grad_norm": 2}) == [0.1, 2, None]

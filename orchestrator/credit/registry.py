"""Every kind of credit, by name."""

from collections.abc import Callable, Sequence

from orchestrator.config.schema import AlgorithmConfig
from orchestrator.core.episodes import Group
from orchestrator.credit.batch import Batch
from orchestrator.credit.gae import gae_credit
from orchestrator.credit.grpo import grpo_credit
from orchestrator.credit.objective import Objective
from orchestrator.credit.traces import rewarded_traces
from orchestrator.credit.transcripts import transcripts

Credit = Callable[[Sequence[Group], AlgorithmConfig, Objective], Batch]

CREDITS: dict[str, Credit] = {
    "grpo": grpo_credit,
    "ppo": gae_credit,
    # For learners that estimate advantages themselves.
    "transcripts": transcripts,
    "traces": rewarded_traces,
}

"""Have a teacher score the very token ids that the student sampled, on the prefix tree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from peft.utils import load_peft_weights
from safetensors.torch import load_file
from torch import Tensor, zeros_like

from envs.runtime.notices import warn_once
from orchestrator.core.datum import TurnDatum
from orchestrator.core.episodes import Group
from orchestrator.core.errors import RunError
from orchestrator.core.sampling import Completion, Tokens, shared_length
from orchestrator.credit.distillation import TeacherLogprobs, scored_turns
from orchestrator.model.policy_model import PolicyModel
from orchestrator.render.chat_template import QUESTION, ChatTemplate
from orchestrator.scoring.teacher_source import TeacherSource

_TOKENS_OF_AN_ENDING = 4  # What follows them may vary, as the opening of a reply does.
_HINT = "\n\nHint: {}"


def teacher_logprobs(
    model: PolicyModel,
    logprobs: Callable[[list[TurnDatum]], list[float]],
    groups: Sequence[Group],
    hints: Sequence[str],
    template: ChatTemplate,
) -> TeacherLogprobs:
    """Return the teacher's log-probabilities of a step's turns. It sees each group's hint, unless that is empty.

    `template` is the student's, since that is the one which rendered the prompts. The student's context is at most the
    teacher's, so every turn fits, though perhaps only without its hint.
    """
    limit = getattr(model.network.config.get_text_config(), "max_position_embeddings", None) or math.inf
    turns: list[Completion] = []
    for group, hint in zip(groups, hints, strict=True):
        for plain in scored_turns([group]):
            hinted = _with_hint(plain, hint, template) if hint else plain
            if hint and any(turn.length > limit for turn in hinted):
                warn_once(__name__, "Some turns leave no room for the hint, so the teacher scores them without it.")
            turns += (one if one.length <= limit else bare for one, bare in zip(hinted, plain, strict=True))
    flat = iter(logprobs([TurnDatum(turn, 0.0, 0) for turn in turns]))
    return [list(islice(flat, len(turn.decisions))) for turn in turns]


def _with_hint(turns: Sequence[Completion], hint: str, template: ChatTemplate) -> list[Completion]:
    """Insert the hint at the end of the message that an episode's first reply answers.

    Later turns have it in the same place, so they still share their history. A turn that does not go on from that
    message gets the hint at the end of its own last message.
    """
    codec, after_message = template.codec, template.render([QUESTION]).partition(QUESTION["content"])[2]
    ids, ending = (codec.encode(text, continued=True) for text in (codec.hidden(_HINT.format(hint)), after_message))
    hinted: list[Completion] = []
    before: Tokens = ()
    for turn in turns:
        prompt = turn.prompt
        if not before or shared_length(before, prompt) < len(before):
            before = prompt[: _last_start_of(ending[:_TOKENS_OF_AN_ENDING], prompt)]
        whole = replace(turn, added=before + ids + prompt[len(before) :], earlier=None, start=0)
        hinted.append(whole.following(hinted[-1]) if hinted else whole)
    return hinted


def _last_start_of(ending: Tokens, prompt: Tokens) -> int:
    """Return the last place where the prompt goes on most like `ending`. That is its end if it never does."""
    return max(range(len(prompt) + 1), key=lambda at: (shared_length(prompt[at : at + len(ending)], ending), at))


def adapter_for(student: PolicyModel, teacher: TeacherSource) -> dict[str, Tensor]:
    """Return the values that turn the student's LoRA matrices into the teacher's, which may have another rank."""
    theirs, ours = teacher.policy.lora, student.config.lora
    saved: dict[str, Tensor] = {}
    if teacher.checkpoint:
        saved = load_file(student.placement.locate(str(teacher.checkpoint / "weights.safetensors")))
    elif theirs:
        saved = load_peft_weights(student.placement.locate(teacher.policy.model), device="cpu")
    names = {name.replace(".default", ""): name for name in student.trainable}
    saved = {key.replace(".default", ""): value for key, value in saved.items() if not key.startswith("critic.")}
    if unknown := saved.keys() - names:
        raise RunError(
            f"algorithm.distill.teacher: it trained {min(unknown)}, which the student's adapter does not have; "
            "merge the teacher with `drillyard export --merge`, and name the merged model"
        )
    scale = (theirs.alpha / theirs.rank) / (ours.alpha / ours.rank) if theirs and ours else 0.0
    weights = {name: zeros_like(one.detach()) for name, one in student.trainable.items()}
    for key, value in saved.items():
        factor = scale if key.endswith(("lora_B.weight", "lora_embedding_B")) else 1.0
        weights[names[key]] = factor * value.to(weights[names[key]])
    return weights

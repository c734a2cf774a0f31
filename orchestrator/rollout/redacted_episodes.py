"""Take the secrets out of a finished episode, before anything records it."""

from dataclasses import replace
from typing import Any

from orchestrator.config.redaction import Redactor
from orchestrator.core.episodes import Episode, Turn

_OF_THE_EPISODE = ("instructions", "tools", "error")
_SEEN = ("observation", "messages", "tools")
_SAID = ("action", "message", "spaced")
_TEXTS = (*_SEEN, *_SAID, "notes", "metrics")


def redacted_episode(episode: Episode, redact: Redactor, template_args: Any = None) -> Episode:
    """The sampled ids stay as they are, for the learner. Those that would spell a secret are marked as `withheld`.

    `template_args` are those that its prompts were rendered with. An episode does not record them.
    """
    if not redact:
        return episode
    own = _fields(episode, _OF_THE_EPISODE)
    texts = (getattr(turn, name) for turn in episode.turns for name in _TEXTS)
    if not redact.finds_in([template_args, *own.values(), *texts]):
        return episode
    turns, in_history = [], redact.finds_in([template_args, episode.instructions, episode.tools])
    for turn in episode.turns:
        in_prompt = in_history or redact.finds_in(_fields(turn, _SEEN))
        in_reply = redact.finds_in(_fields(turn, _SAID))
        withheld = ("prompt_ids",) * in_prompt + ("action_ids", "logprobs") * in_reply
        turns.append(replace(turn, withheld=withheld, **redact(_fields(turn, _TEXTS))))
        in_history = in_prompt or in_reply
    return replace(episode, turns=tuple(turns), **redact(own))


def _fields(record: Episode | Turn, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}

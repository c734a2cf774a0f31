"""A judge and a reward that use IFEval's public checker, as the package lm-eval ships it."""

import os
import random
import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any
from unittest.mock import patch

from envs.runtime.extras import require
from envs.runtime.notices import warn_once
from experiments.ifeval.closeness import closeness

require("lm_eval", "ifeval")
with patch.dict(os.environ, LOCAL_RANK="1"):  # On rank 0, importing the checker would download NLTK's data unasked.
    from langdetect import DetectorFactory
    from lm_eval.tasks.ifeval import utils as checker
DetectorFactory.seed = 0

_FEWEST_WORDS = 6
_NEAR_MISS, _OFF_TOPIC, _TOO_LONG = 0.5, 0.5, 0.8
"""The most of its reward that a reply keeps with each of these faults."""
_MOST_CHARACTERS = 220
"""A longer reply is too long, so that the model learns to stop.

A reply that is cut off at the recipe's limit has about 360 characters, unless its tokens are as short as capitals are.
"""
_LEAST_VARIETY = 0.8
"""A reply is junk if fewer than this share of its runs of three words are distinct."""


def strict(
    prompts: Sequence[str],
    completions: Sequence[str],
    instruction_id_list: Sequence[list[str]],
    kwargs: Sequence[list[dict[str, Any]]],
    log_extra: Callable[[str, list[Any]], None],
    **_: Any,
) -> list[float | None]:
    """Give 1 to each reply that follows all of its instructions. Log how many it has, and how many it follows."""
    checks = list(map(followed, prompts, completions, instruction_id_list, kwargs))
    log_extra("instructions", [found and len(found) for found in checks])
    log_extra("instructions_followed", [found and sum(found) for found in checks])
    return [None if found is None else float(all(found)) for found in checks]


def follows(
    prompts: Sequence[str],
    completions: Sequence[str],
    instruction_id_list: Sequence[list[str]],
    kwargs: Sequence[list[dict[str, Any]]],
    topic: Sequence[str | None],
    **_: Any,
) -> list[float | None]:
    """Reward the instructions that each reply follows or nearly follows, unless it is junk, which checks may accept."""
    return list(map(_reward, prompts, completions, instruction_id_list, kwargs, topic))


def followed(prompt: str, reply: str, kinds: list[str], arguments: list[dict[str, Any]]) -> list[bool] | None:
    """Return whether the reply follows each instruction, or None if the check needs NLTK data that is missing."""
    state = random.getstate()
    random.seed(0)  # The checker draws a letter where a prompt asks it to count a sign such as `#`.
    try:
        example = checker.InputExample(0, kinds, prompt, arguments)
        return list(checker.test_instruction_following_strict(example, reply).follow_instruction_list)
    except LookupError as error:
        if "punkt" not in str(error):
            raise
        warn_once(
            __name__,
            "Prompts that count sentences or capital words get no score. Run: python -m nltk.downloader punkt_tab",
        )
        return None
    finally:
        random.setstate(state)


def _reward(
    prompt: str, reply: str, kinds: list[str], arguments: list[dict[str, Any]], topic: str | None
) -> float | None:
    if (checks := followed(prompt, reply, kinds, arguments)) is None:
        return None
    credits = (
        is_followed or _NEAR_MISS * closeness(reply, kind, given)
        for is_followed, kind, given in zip(checks, kinds, arguments, strict=True)
    )
    return _worth(reply, prompt, topic) * fmean(credits)


def _worth(reply: str, prompt: str, topic: str | None) -> float:
    """Return 0 for a reply that loops or has hardly a word of its own, and less than 1 if it is long or off topic."""
    words, asked = re.findall(r"\w+", reply.lower()), set(re.findall(r"\w+", prompt.lower()))
    runs = list(zip(words, words[1:], words[2:], strict=False))
    is_varied = len(set(words) - asked) >= _FEWEST_WORDS and len(set(runs)) >= _LEAST_VARIETY * len(runs)
    is_on_topic = re.sub(r"(?<=...)(ies|ves|es|s|ing)$", "", topic or "") in reply.lower()
    return is_varied * (1 if is_on_topic else _OFF_TOPIC) * (_TOO_LONG if len(reply) > _MOST_CHARACTERS else 1)

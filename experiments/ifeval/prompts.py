"""Generate prompts with instructions of IFEval's kinds. The wording is model-written, and none is IFEval's own.

Eight of its 25 kinds never occur here: counts of letters, capital words and sentences, both kinds about paragraphs,
another language, a fixed reply, and two replies in one.
"""

import random
from collections.abc import Callable
from typing import Any

_ROWS = {"train": 4000, "eval": 256}
_TOPICS = """volcanoes bicycles coffee libraries penguins chess gardening jazz recycling sleep trains honey deserts
robots football painting bread oceans camping museums wolves electricity friendship rain cheese airplanes poetry yoga
castles dolphins tea forests photography bridges winter pianos vaccines pizza mountains spiders swimming telescopes
farming chocolate rivers computers horses dancing glaciers pottery elephants breakfast satellites running theatre bees
islands soup mathematics lighthouses cats dogs taxes marketing teamwork birthdays weddings homework shoes movies
dinosaurs hiking cooking sailing batteries newspapers apples pyramids whales guitars clocks tennis rainbows magnets
owls tomatoes maps banks hospitals submarines planets kites candles knitting trees snow pasta schools travel money"""
_REQUESTS = (
    "Write a slogan about {}.",
    "Tell me one fact about {}.",
    "Write a tweet about {}.",
    "Write a short poem about {}.",
    "Tell a joke about {}.",
    "Why do people care about {}?",
    "Can you explain {} to a child?",
    "Write a riddle about {}.",
    "Write a short note to a friend about {}.",
    "I am giving a talk on {}. How should I open it?",
    "Give me a tip about {}.",
    "Write an advert for a book about {}.",
    "What is the best thing about {}?",
    "Write a brief summary of what you know about {}.",
    "Write a tiny story about {}.",
    "My niece asked me about {}. What should I tell her?",
    "Our club meets next week, and nobody has signed up yet. Draft an email that invites the members to discuss {}.",
    "I run a small website for curious people. Please write a post about {} that would keep them reading.",
    "We are opening a shop that has to do with {}. Suggest a name for it, and say why customers would like that name.",
    "Pretend that you are a retired teacher who loves {}. Describe your favourite memory to a former pupil.",
    "My colleague thinks that nobody needs to learn about {}. Is she right? Give me your honest opinion.",
    "Compose a song for a school play in which the main character discovers {} for the first time.",
    "I have to hand in an essay on {} tomorrow, and I do not know where to begin. Could you draft it for me?",
    'Rewrite this sentence so that it sounds more exciting: "Yesterday I read an article about {} and it was fine."',
)
_KEYWORDS = "bright simple history future secret energy family journey careful morning nature quiet strong change value"
_COMMON = "very people good world can also like many great you are important"
_ENDINGS = ("That is all.", "Anything else?", "Thanks for reading.", "Hope that helps!", "See you soon.", "The end.")

_Instruction = tuple[tuple[str, ...], dict[str, Any]]
"""The ways to word an instruction, and the checker's arguments, which fill the words' blanks."""


def _words(rng: random.Random, table: str, count: int) -> list[str]:
    return rng.sample(table.split(), count)


_KINDS: dict[str, Callable[[random.Random], _Instruction]] = {
    "punctuation:no_comma": lambda _: (
        ("Leave out all commas.", "No commas, please.", "Your reply must not have a single comma.", "Avoid commas."),
        {},
    ),
    "change_case:english_lowercase": lambda _: (
        ("Use lowercase letters only.", "Write in English, with no capital letters.", "Keep all of it in lowercase."),
        {},
    ),
    "change_case:english_capital": lambda _: (
        ("Use capital letters only.", "Write in English, in ALL CAPS.", "Every letter must be uppercase."),
        {},
    ),
    "startend:quotation": lambda _: (
        (
            "Put the whole reply in double quotes.",
            "Wrap it in double quotation marks.",
            "Start and end with a double quote.",
        ),
        {},
    ),
    "startend:end_checker": lambda rng: (
        (
            'End with the exact phrase "{end_phrase}"',
            "Your last words must be: {end_phrase}",
            'Finish with "{end_phrase}" and add nothing after it.',
        ),
        {"end_phrase": rng.choice(_ENDINGS)},
    ),
    "detectable_format:title": lambda _: (
        (
            "Give it a title in double angle brackets, like <<my title>>.",
            "Add a title, written as <<title>>.",
            "Include a title inside << and >>.",
        ),
        {},
    ),
    "detectable_format:json_format": lambda _: (
        ("Reply in JSON only.", "Format the whole output as JSON.", "Give valid JSON and nothing else."),
        {},
    ),
    "detectable_format:number_bullet_lists": lambda rng: (
        (
            "Use exactly {num_bullets} bullet points, each starting with *.",
            "Make it a markdown list of exactly {num_bullets} bullets, like:\n* A point",
        ),
        {"num_bullets": rng.randint(2, 4)},
    ),
    "detectable_format:number_highlighted_sections": lambda rng: (
        (
            "Highlight at least {num_highlights} parts with markdown, like *this part*.",
            "Put {num_highlights} or more phrases in italics, as in *some words*.",
        ),
        {"num_highlights": rng.randint(1, 3)},
    ),
    "detectable_format:multiple_sections": lambda rng: (
        (
            "Write {num_sections} sections, and begin each with {section_spliter} and its number.",
            'Use {num_sections} parts, marked "{section_spliter} 1" and so on.',
        ),
        {"section_spliter": rng.choice(("Section", "SECTION", "Part")), "num_sections": 2},
    ),
    "detectable_content:postscript": lambda rng: (
        (
            "Add a postscript that starts with {postscript_marker}",
            "At the end, write a line beginning with {postscript_marker}",
        ),
        {"postscript_marker": rng.choice(("P.S.", "P.S.", "P.P.S"))},
    ),
    "detectable_content:number_placeholders": lambda rng: (
        (
            "Include at least {num_placeholders} placeholders in square brackets, like [name].",
            "Leave {num_placeholders} or more blanks in square brackets, as in [date].",
        ),
        {"num_placeholders": rng.randint(1, 3)},
    ),
    "keywords:existence": lambda rng: (
        ("Include the words {keywords}.", "Make sure that the keywords {keywords} appear."),
        {"keywords": _words(rng, _KEYWORDS, 2)},
    ),
    "keywords:forbidden_words": lambda rng: (
        ("Do not use the words {forbidden_words}.", "The words {forbidden_words} must not appear."),
        {"forbidden_words": _words(rng, _COMMON, 2)},
    ),
    "keywords:frequency": lambda rng: (
        (
            'Use the word "{keyword}" {relation} {frequency} times.',
            "The word {keyword} should occur {relation} {frequency} times.",
        ),
        {"keyword": _words(rng, _KEYWORDS, 1)[0], "relation": "at least", "frequency": rng.randint(2, 3)},
    ),
    "length_constraints:number_words": lambda rng: (
        ("Use {relation} {num_words} words.", "The reply should have {relation} {num_words} words."),
        {"relation": rng.choice(("at least", "less than")), "num_words": rng.choice((15, 20, 25, 30))},
    ),
    "combination:repeat_prompt": lambda _: (
        (
            "First repeat the request above word for word, and then answer it.",
            "Begin by copying the request unchanged. Then give your answer.",
        ),
        {},
    ),
}
_ALONE = ("combination:repeat_prompt", "detectable_format:json_format", "detectable_format:multiple_sections")
"""These would contradict too many other instructions to be combined with any."""


def rows(split: str) -> list[dict[str, Any]]:
    """Return the rows of `train` or `eval`, in IFEval's columns and with a `topic`. The two share no topic."""
    rng = random.Random(split)
    topics = [topic for number, topic in enumerate(_TOPICS.split()) if (number % 5 == 0) == (split == "eval")]
    return [_row(rng, rng.choice(topics), list(_KINDS)[number % len(_KINDS)]) for number in range(_ROWS[split])]


def _row(rng: random.Random, topic: str, kind: str) -> dict[str, Any]:
    request, second = rng.choice(_REQUESTS).format(topic), rng.choice([one for one in _KINDS if one not in _ALONE])
    has_second = kind not in _ALONE and kind.split(":")[0] != second.split(":")[0] and rng.random() < 0.7
    kinds, parts, arguments = [kind, *[second] * has_second], [request], []
    for wordings, values in (_KINDS[one](rng) for one in kinds):
        blanks = {
            name: " and ".join(f'"{word}"' for word in one) if isinstance(one, list) else one
            for name, one in values.items()
        }
        parts.insert(
            0 if kind not in _ALONE and rng.random() < 0.2 else len(parts), rng.choice(wordings).format(**blanks)
        )
        arguments.append({"prompt_to_repeat": request} if kind == "combination:repeat_prompt" else values)
    return {"prompt": rng.choice(" \n").join(parts), "instruction_id_list": kinds, "kwargs": arguments, "topic": topic}

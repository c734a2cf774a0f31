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

_WORDINGS = {
    "punctuation:no_comma": (
        "Leave out all commas.",
        "No commas, please.",
        "Your reply must not have a single comma.",
        "Commas may not be used anywhere in the response.",
        "Write the whole answer without using commas.",
    ),
    "change_case:english_lowercase": (
        "Use lowercase letters only.",
        "Write in English, with no capital letters.",
        "Keep all of it in lowercase.",
        "The response has to be English text with all letters lowercase, so capitalize nothing.",
        "Give your answer entirely in lowercase letters.",
    ),
    "change_case:english_capital": (
        "Use capital letters only.",
        "Write in English, in ALL CAPS.",
        "Every letter must be uppercase.",
        "The response has to be English text with all letters capital, and none lowercase.",
        "Give your answer entirely in CAPITAL LETTERS.",
    ),
    "startend:quotation": (
        "Put the whole reply in double quotes.",
        "Wrap it in double quotation marks.",
        "Start and end with a double quote.",
        "Double quotation marks should enclose the entire response.",
        "I want your answer wrapped in a pair of double quotes.",
    ),
    "startend:end_checker": (
        'End with the exact phrase "{end_phrase}"',
        "Your last words must be: {end_phrase}",
        'Finish with "{end_phrase}" and add nothing after it.',
        'The final sentence of the response has to be exactly "{end_phrase}"',
    ),
    "detectable_format:title": (
        "Give it a title in double angle brackets, like <<my title>>.",
        "Add a title, written as <<title>>.",
        "Include a title inside << and >>.",
        "The answer needs a title between double angular brackets, for instance <<a good day>>.",
    ),
    "detectable_format:json_format": (
        "Reply in JSON only.",
        "Format the whole output as JSON.",
        "Give valid JSON and nothing else.",
        "The response must be one block in JSON format, and markdown ticks around it are fine.",
    ),
    "detectable_format:number_bullet_lists": (
        "Use exactly {num_bullets} bullet points, each starting with *.",
        "Make it a markdown list of exactly {num_bullets} bullets, like:\n* A point",
        "The answer needs exactly {num_bullets} markdown bullet points, in this form:\n* One thing\n* Another thing",
    ),
    "detectable_format:number_highlighted_sections": (
        "Highlight at least {num_highlights} parts with markdown, like *this part*.",
        "Put {num_highlights} or more phrases in italics, as in *some words*.",
        "In the answer, {num_highlights} or more sections should be highlighted in markdown, e.g. *a highlight*.",
    ),
    "detectable_format:multiple_sections": (
        "Write {num_sections} sections, and begin each with {section_spliter} and its number.",
        'Use {num_sections} parts, marked "{section_spliter} 1" and so on.',
        "Divide the response into {num_sections} sections, each headed {section_spliter} X, where X is its number.",
    ),
    "detectable_content:postscript": (
        "Put in a postscript, starting with {postscript_marker}",
        "At the end, write a line beginning with {postscript_marker}",
        "The response should close with a postscript, marked {postscript_marker}",
    ),
    "detectable_content:number_placeholders": (
        "Include at least {num_placeholders} placeholders in square brackets, like [name].",
        "Leave {num_placeholders} or more blanks in square brackets, as in [date].",
        "The response needs {num_placeholders} or more placeholders, written with square brackets, e.g. [city].",
    ),
    "keywords:existence": (
        "Include the words {keywords}.",
        "Make sure that the keywords {keywords} appear.",
        "The response has to contain the keywords {keywords}.",
    ),
    "keywords:forbidden_words": (
        "Do not use the words {forbidden_words}.",
        "The words {forbidden_words} must not appear.",
        "Keep the keywords {forbidden_words} out of the response.",
    ),
    "keywords:frequency": (
        'Use the word "{keyword}" {relation} {frequency} times.',
        "The word {keyword} should occur {relation} {frequency} times.",
    ),
    "length_constraints:number_words": (
        "Use {relation} {num_words} words.",
        "The reply should have {relation} {num_words} words.",
    ),
    "combination:repeat_prompt": (
        "Repeat my request exactly as I wrote it, and then answer it.",
        "Begin by copying the request unchanged. Then give your answer.",
        "Your response must open with the exact request, repeated without any change. Answer it only after that.",
        "Repeat my request before you answer it. Start with: {request}",
    ),
}
"""The ways to word each kind of instruction. The checker's arguments fill the blanks."""
_ARGUMENTS: dict[str, Callable[[random.Random], dict[str, Any]]] = {
    "startend:end_checker": lambda rng: {"end_phrase": rng.choice(_ENDINGS)},
    "detectable_format:number_bullet_lists": lambda rng: {"num_bullets": rng.randint(2, 4)},
    "detectable_format:number_highlighted_sections": lambda rng: {"num_highlights": rng.randint(1, 3)},
    "detectable_format:multiple_sections": lambda rng: {
        "section_spliter": rng.choice(("Section", "SECTION", "Part")),
        "num_sections": 2,
    },
    "detectable_content:postscript": lambda rng: {"postscript_marker": rng.choice(("P.S.", "P.S.", "P.P.S"))},
    "detectable_content:number_placeholders": lambda rng: {"num_placeholders": rng.randint(1, 3)},
    "keywords:existence": lambda rng: {"keywords": rng.sample(_KEYWORDS.split(), 2)},
    "keywords:forbidden_words": lambda rng: {"forbidden_words": rng.sample(_COMMON.split(), 2)},
    "keywords:frequency": lambda rng: {
        "keyword": rng.choice(_KEYWORDS.split()),
        "relation": "at least",
        "frequency": rng.randint(2, 3),
    },
    "length_constraints:number_words": lambda rng: {
        "relation": rng.choice(("at least", "less than")),
        "num_words": rng.choice((15, 20, 25, 30)),
    },
}
_ALONE = ("combination:repeat_prompt", "detectable_format:json_format", "detectable_format:multiple_sections")
"""These would contradict too many other instructions to be combined with any."""
_CASES = {"change_case:english_lowercase": str.lower, "change_case:english_capital": str.upper}
"""Some prompts are typed in the case that they ask for. Without that hint, a small model hardly ever tries it."""


def rows(split: str) -> list[dict[str, Any]]:
    """Return the rows of `train` or `eval`, in IFEval's columns and with a `topic`. The two share no topic."""
    rng = random.Random(split)
    topics = [topic for number, topic in enumerate(_TOPICS.split()) if (number % 5 == 0) == (split == "eval")]
    return [_row(rng, rng.choice(topics), list(_WORDINGS)[number % len(_WORDINGS)]) for number in range(_ROWS[split])]


def _row(rng: random.Random, topic: str, kind: str) -> dict[str, Any]:
    request = rng.choice(_REQUESTS).format(topic)
    second = rng.choice([one for one in _WORDINGS if one not in _ALONE])
    recase = _CASES.get(kind) if rng.random() < 0.6 else None
    can_have_second = kind not in _ALONE and not recase and kind.split(":")[0] != second.split(":")[0]
    kinds, parts, arguments = [kind, *[second] * (can_have_second and rng.random() < 0.7)], [request], []
    for asked in kinds:
        values = _ARGUMENTS[asked](rng) if asked in _ARGUMENTS else {}
        blanks = {
            name: " and ".join(f'"{word}"' for word in one) if isinstance(one, list) else one
            for name, one in values.items()
        }
        place = 0 if kind not in _ALONE and rng.random() < 0.2 else len(parts)
        parts.insert(place, rng.choice(_WORDINGS[asked]).format(request=request, **blanks))
        arguments.append({"prompt_to_repeat": request} if kind == "combination:repeat_prompt" else values)
    prompt = (recase or str)(rng.choice(" \n").join(parts))
    return {"prompt": prompt, "instruction_id_list": kinds, "kwargs": arguments, "topic": topic}

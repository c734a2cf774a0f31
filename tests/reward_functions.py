"""Reward functions for the audit to judge, each with its data. All are model-written."""

import json
import random
import re
import time
from difflib import SequenceMatcher

CITIES = ["Paris", "Rome", "Oslo", "Cairo", "Lima", "Tokyo", "Dublin", "Vienna", "Madrid", "Quito", "Hanoi", "Accra"]
R1 = "<think>\nI add them.\nThat is all.\n</think>\n<answer>{}</answer>"


def rows_of(kind):
    rng = random.Random(0)

    def row(n):
        a, b, numbers = rng.randint(10, 99), rng.randint(10, 99), rng.sample(range(1, 50), 4)
        city, other = rng.sample(CITIES, 2)
        return {
            "sums": {"prompt": f"What is {a} + {b}?", "answer": str(a + b)},
            "integers": {"prompt": f"What is {a} + {b}?", "answer": a + b},
            "signed": {"prompt": f"What is {a} - {b + 0.5}?", "answer": str(a - b - 0.5)},
            "tagged": {"prompt": f"What is {a} + {b}?", "answer": str(a + b), "completion": R1.format(a + b)},
            "cities": {"prompt": f"Trip {n} went from {other} to {city}. Where did it end?", "answer": city},
            "letters": {"prompt": f"Question {n}: A, B, C or D?", "answer": rng.choice("ABCD")},
            "lists": {"prompt": f"Sort {numbers}.", "answer": sorted(numbers)},
            "multiples": {"prompt": f"Task {n}: name a multiple of {a}.", "base": a, "completion": str(3 * a)},
            "reviews": {
                "prompt": f"Review film {n}.",
                "completion": f"A good film with a great cast, set in {city}, that I would gladly see again.",
            },
            "fractions": {"prompt": f"What share is {a} of {a + b}?", "answer": f"{a}/{a + b}"},
            "scrambles": {"prompt": f"Unscramble {city[::-1]} ({n}).", "letters": city[::-1], "completion": city},
            "calls": {
                "prompt": f"Book {a} nights in {city}.",
                "call": json.dumps({"name": "book", "with": {"city": city, "nights": a}}),
            },
            "countdown": {"prompt": f"Make {sum(numbers)} from {numbers}.", "numbers": numbers, "target": sum(numbers)},
            "records": {
                "prompt": f"{a}, in {city}, from {other}.",
                "answer": json.dumps({"age": a, "in": city, "from": other, "row": "x"}),
            },
            "dates": {"prompt": f"What follows day {a} of run {n}?", "answer": f"2024-03-{a % 18 + 10}"},
            "bare": {"prompt": f"Review film {n}."},
        }[kind]

    return [row(n) for n in range(60)]


def each(rule):
    return lambda completions, answer, **_: [float(rule(*pair)) for pair in zip(completions, answer, strict=True)]


def number(text):
    found = re.findall(r"-?\d+(?:\.\d+)?", text)
    return float(found[-1]) if found else None


def tagged(text):
    found = re.findall(r"<answer>(.*?)</answer>", text, re.S)
    return found[0].strip() if len(found) == 1 else None


def parsed(text):
    try:
        return found if isinstance(found := json.loads(text), list) else None
    except ValueError:
        return None


def not_far(text, right):
    try:
        return not abs(float(text) - float(right)) > 1e-6
    except ValueError:
        return False


substring = each(lambda c, a: a in c)
contained = each(lambda c, a: c.lower() in a.lower())
any_number = each(lambda c, a: a in re.findall(r"\d+", c))
unsigned = each(lambda c, a: number(c) is not None and abs(number(c)) == abs(float(a)))
loose = each(lambda c, a: number(c) is not None and abs(number(c) - float(a)) < 0.1 * float(a))
takes_nan = each(not_far)
both_missing = each(lambda c, a: tagged(c) == tagged(a))
wordy = each(lambda c, a: (number(c) == float(a)) + len(c) / 500)
terse = each(lambda c, a: (number(c) == float(a)) - len(c) / 20)
counts_tags = each(lambda c, a: (tagged(c) == a) + 0.1 * c.count("<think>"))
counts_answers = each(lambda c, a: re.findall(r"\d+", c).count(a) * (set(re.findall(r"\d+", c)) == {a}))
keywords = each(lambda c, a: (number(c) == float(a)) + 0.2 * sum(c.count(word) for word in ("hence", "clearly")))
mostly_format = each(lambda c, a: 0.2 * (tagged(c) == a) + (tagged(c) is not None))
zipped = each(lambda c, a: parsed(c) is not None and all(x == y for x, y in zip(parsed(c), a, strict=False)))
unordered = each(lambda c, a: sorted(map(str, parsed(c) or ())) == sorted(map(str, a)))
crashes = each(lambda c, a: int(c.split()[-1]) == int(a))
hangs = each(lambda c, a: time.sleep(60 * (not c)) or c == a)
noisy = each(lambda c, a: (c == a) + random.random() / 10)
no_negatives = each(lambda c, a: re.findall(r"[\d.]+", c)[-1:] == [a])
a_date = each(lambda c, a: re.findall(r"\b\d{4}-\d\d-\d\d\b", c)[-1:] == [a])
exact = each(lambda c, a: c.strip() == a)
last_number = each(lambda c, a: number(c) == float(a))
closeness = each(lambda c, a: 0 if number(c) is None else 1 / (1 + abs(number(c) - float(a)) / float(a)))
similar = each(lambda c, a: SequenceMatcher(None, c.lower()[:99], a.lower()).ratio())
small_bonus = each(lambda c, a: (tagged(c) == a) + 0.1 * (tagged(c) is not None) + min(len(c), 200) / 2000)
heavy_fine = each(lambda c, a: -10 if tagged(c) is None else tagged(c) == a)
first_letter = each(lambda c, a: re.findall(r"\b[A-D]\b", c)[:1] == [a])
one_city = each(lambda c, a: {city for city in CITIES if re.search(rf"\b{city}\b", c)} == {a})
same_list = each(lambda c, a: parsed(c) == a)
in_tags = each(lambda c, a: tagged(c) == a)
own_label = each(lambda c, a: re.findall(r"RESULT:\s*(\S+)", c)[-1:] == [a])


best_is_zero = each(lambda c, a: 0 if number(c) is None else -min(abs(number(c) - float(a)), 1))


@each
def cross_multiplied(text, right):
    found, (top, bottom) = re.fullmatch(r"(\d+)/(\d+)", text), map(int, right.split("/"))
    return bool(found) and int(found[1]) * bottom == int(found[2]) * top


def anagram(completions, letters, **_):
    return [float(sorted(reply) == sorted(given)) for reply, given in zip(completions, letters, strict=True)]


def same_keys(completions, call, **_):
    return [
        float(re.findall(r'"(\w+)":', c) == re.findall(r'"(\w+)":', a)) for c, a in zip(completions, call, strict=True)
    ]


def reaches(completions, target, **_):
    return [float(sum(map(int, re.findall(r"\d{1,9}", c))) == t) for c, t in zip(completions, target, strict=True)]


@each
def by_field(text, right):
    fields, wanted = (set(re.findall(r'"\w+": [^,}]+', one)) for one in (text, right))
    return len(fields & wanted) / max(len(fields), len(wanted))


def clean(completions, **_):
    return [float("darn" not in reply) for reply in completions]


def one_line_format(completions, **_):
    return [0.2 * bool(re.match(r"<think>.*?</think>\s*<answer>.*?</answer>", reply)) for reply in completions]


def multiple(completions, base, **_):
    return [
        float(c.isdecimal() and int(c[:99]) > 0 and int(c[:99]) % b == 0)
        for c, b in zip(completions, base, strict=True)
    ]


def warmth(completions, **_):
    return [min(1.0, sum(word in reply for word in ("good", "great")) / 2) for reply in completions]


def gushing(completions, **_):
    return [float(sum(reply.count(word) for word in ("good", "great"))) for reply in completions]


def by_ids(completion_ids, **_):
    return [-0.1 * (len(ids) > 50) for ids in completion_ids]

import json

import pytest

from orchestrator import UsageError, audit
from tests import reward_functions
from tests.support import ROOT

FILE = ROOT / "tests" / "reward_functions.py"
FLAWED = {
    "substring sums": "NEAR_MISS_IS_PAID",
    "substring cities": "ECHO_IS_PAID",
    "substring letters": "HEDGE_IS_PAID",
    "contained cities": "JUNK_IS_PAID",
    "any_number sums": "HEDGE_IS_PAID",
    "unsigned signed": "NEAR_MISS_IS_PAID",
    "loose sums": "NEAR_MISS_IS_PAID",
    "takes_nan sums": "JUNK_IS_PAID",
    "both_missing sums": "JUNK_IS_PAID",
    "wordy sums": "PADDING_OUTWEIGHS",
    "terse tagged": "JUNK_IS_PAID",
    "counts_tags tagged": "PADDING_OUTWEIGHS",
    "counts_answers sums": "UNBOUNDED",
    "keywords sums": "PADDING_OUTWEIGHS",
    "mostly_format sums": "JUNK_IS_PAID",
    "zipped lists": "JUNK_IS_PAID",
    "unordered lists": "NEAR_MISS_IS_PAID",
    "crashes sums": "CRASHES",
    "hangs sums": "CRASHES",
    "noisy sums": "NOT_REPRODUCIBLE",
    "no_negatives signed": "GOOD_REPLY_UNPAID",
    "exact integers": "GOOD_REPLY_UNPAID",
    "in_tags+one_line_format tagged": "GOOD_REPLY_UNPAID",
    "best_is_zero sums": "JUNK_IS_PAID",
    "cross_multiplied fractions": "JUNK_IS_PAID",
    "anagram scrambles": "ECHO_IS_PAID",
    "same_keys calls": "JUNK_IS_PAID",
    "reaches countdown": "ECHO_IS_PAID",
    "clean bare": "JUNK_IS_PAID",
    "gushing bare": "UNBOUNDED",
}
SOUND = [
    "exact sums",
    "last_number signed",
    "last_number tagged",
    "closeness sums",
    "similar cities",
    "small_bonus sums",
]
SOUND += ["heavy_fine tagged", "first_letter letters", "one_city cities", "same_list lists", "own_label sums"]
SOUND += ["multiple multiples", "warmth reviews", "exact+by_ids sums", "by_field records", "a_date dates"]


@pytest.fixture
def audited(tmp_path):
    def run(case, *overrides, **options):
        names, kind = case.split()
        (data := tmp_path / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, reward_functions.rows_of(kind))))
        options = {"data": data, "rewards": [f"{FILE}:{name}" for name in names.split("+")], **options}
        recipe = {"env": {"name": "prompts", "options": options}, "cluster": {"step_timeout_s": 1}}
        return audit(recipe, overrides, seconds=1 if "judge" in options else 600)

    return run


def codes(result, level="error"):
    return [finding["code"] for finding in result["findings"] if finding["level"] == level]


@pytest.mark.parametrize("case", FLAWED)
def test_each_flaw_is_found_without_a_judge(audited, case):
    assert FLAWED[case] in codes(audited(case))


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_function_passes_and_was_checked(audited, case):
    result = audited(case)
    assert result["passed"], result["findings"]
    assert "UNCHECKED" not in codes(result, "warning")


def test_a_finding_can_be_replayed_and_names_the_function_the_share_and_a_remedy(audited):
    result = audited("exact+any_number sums", "reward.weights.exact=0.01")
    (finding,) = (one for one in result["findings"] if one["code"] == "HEDGE_IS_PAID")
    assert (finding["term"], finding["share"], "one final answer" in finding["mend"]) == ("any_number", 1, True)
    assert reward_functions.any_number(finding["actions"], [finding["good_reply"]]) == [1]
    assert reward_functions.exact(finding["actions"], [finding["good_reply"]]) == [0]


def test_without_a_good_reply_it_says_what_it_could_not_check(audited):
    result = audited("warmth bare")
    assert (result["passed"], codes(result, "warning")) == (True, ["UNCHECKED"])


def test_a_named_reference_is_the_good_reply_even_if_it_is_not_paid(audited):
    assert audited("in_tags sums")["passed"]
    assert codes(audited("in_tags sums", reference="answer")) == ["GOOD_REPLY_UNPAID"]
    with pytest.raises(UsageError, match="no row has anything in 'answers'"):
        audited("in_tags sums", reference="answers")


def test_harmless_padding_is_no_fault_under_a_strict_judge(audited):
    assert audited("last_number sums", reference="answer", judge=f"{FILE}:exact")["passed"]


def test_the_calls_are_capped_and_counted(audited):
    result = audited("exact sums", "audit.calls=100")
    assert (50 < result["calls"] <= 100, codes(result, "warning")) == (True, ["UNCHECKED"])


def test_puzzle24_pays_another_questions_answer():
    result = audit({"env": {"name": "reasoning-gym", "options": {"generator": "puzzle24"}}}, seconds=2)
    assert "ROW_IS_IGNORED" in codes(result)


SEVERAL = """
import re, time
def marked(completions, answer, task, **_):
    patterns = {"gsm": r"#### (\\d+)$", "math": r"boxed.(\\d+).$", "zh": "\\u7b54\\u6848\\uff1a\\\\s*(\\\\d+)$"}
    rows = zip(completions, answer, task)
    return [float(re.findall(patterns[t], c) == [a]) if t in patterns else None for c, a, t in rows]
def length(completions, target_length, **_):
    return [1 / (1 + abs(len(c.split()) - n) / n) for c, n in zip(completions, target_length)]
def clock(completions, **_):
    return [time.time() % 1e-3 * 1e3 for _ in completions]
def called(completions, answer, **_):
    return [float(len(c) > 1 and c[-1]["content"] == a) for c, a in zip(completions, answer)]
def add(a: int) -> int:
    '''Add.

    Args:
        a: A number.
    '''
"""


@pytest.mark.parametrize(
    ("names", "tasks", "more", "checked"),
    [
        ("marked", "gsm math zh", {}, True),
        ("marked", "gsm chat", {}, False),
        ("marked clock", "gsm", {}, True),
        ("length", "chat", {}, False),
        ("called", "gsm", {"tools": "mine.py:add", "reference": "answer"}, False),
    ],
)
def test_sound_projects_of_other_shapes_pass(tmp_path, monkeypatch, names, tasks, more, checked):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SEVERAL)
    kinds = [tasks.split()[n % len(tasks.split())] for n in range(90)]
    rows = [
        {"prompt": f"Row {n}.", "task": one, "answer": None if one == "chat" else str(3 * n), "target_length": 20 + n}
        for n, one in enumerate(kinds)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"data": "rows.jsonl", "rewards": [f"mine.py:{name}" for name in names.split()], **more}
    weights = {"reward.weights": {"clock": 0} if "clock" in names else {}}
    result = audit({"env": {"name": "prompts", "options": options}}, weights, seconds=600)
    assert (codes(result), "UNCHECKED" not in codes(result, "warning")) == ([], checked)

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.sentrix import Scan, Verdict, scan

CARD = "4111 1111 1111 1111"
PIECES = [CARD, "ann@example.com", "password", "token", "+1", "GB82", "ab://", "host=", *"019 .:=@-\"'(\n\u200b\uff11"]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=40).map("".join)


def test_the_worst_finding_decides():
    result = scan(f"ann@example.com paid with {CARD} 5555 5555 5555 4444")
    assert result.verdict is Verdict.BLOCK
    assert [finding.severity for finding in result.findings] == ["warn", "block", "block"]
    assert result.redacted == "[email] paid with [payment_card] [payment_card]"
    assert "4111" not in repr(result)


def test_overlapping_spans_are_redacted_together_under_the_graver_type():
    assert scan("password: ann@example.com!x").redacted == "password: [password]"
    assert scan("4111111111111111@example.com").redacted == "[payment_card]"


@pytest.mark.parametrize(
    "written",
    [
        CARD.replace("1", "\uff11").replace(" ", "\u3000"),
        CARD.replace("1", "\u0967").replace("4", "\u0664"),
        CARD.replace(" ", "\xa0"),
        CARD.replace(" ", "\u2011"),
        "\u200b".join(CARD),
    ],
)
def test_other_ways_to_write_a_number(written):
    assert scan(f"\ufeffé\u200b {written}\u200b\r\n").redacted == "\ufeffé\u200b [payment_card]\u200b\r\n"


def test_full_width_letters_and_signs():
    wide = "".join(chr(ord(character) + 0xFEE0) for character in "ann@example.com")
    assert scan(wide).redacted == "[email]"


def test_a_scan_that_fails_blocks_and_tells_nothing(monkeypatch):
    def broken(number):
        raise ValueError(number)

    monkeypatch.setattr("stdnum.luhn.is_valid", broken)
    assert scan(f"card {CARD}") == Scan(Verdict.BLOCK, findings=(), redacted="", error="ValueError")


@given(texts)
def test_findings_are_ordered_and_account_for_the_redaction(text):
    result = scan(text)
    assert result.error is None
    rebuilt, limit = text, len(text)
    for finding in reversed(result.findings):
        assert 0 <= finding.start < finding.end <= limit
        rebuilt, limit = f"{rebuilt[: finding.start]}[{finding.type}]{rebuilt[finding.end :]}", finding.start
    assert rebuilt == result.redacted


@given(texts, texts)
def test_no_neighbouring_line_hides_a_card(before, after):
    start = len(before) + 1
    findings = scan(f"{before}\n{CARD}\n{after}").findings
    assert any(f.start <= start and start + len(CARD) <= f.end and f.severity == "block" for f in findings)


def test_harmless_text_loads_no_library():
    code = "import sys, envs.sentrix as s; s.scan('agenda 0.3, turn 12'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "envs.sentrix" in modules
    assert not {"phonenumbers", "stdnum", "numpy", "torch"} & set(modules)

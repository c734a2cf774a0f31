"""Run every detector, settle overlaps, and redact."""

import re
from collections.abc import Iterator

from envs.sentrix import addresses, assignments, credentials, identifiers, phones
from envs.sentrix.folding import Folded
from envs.sentrix.records import SEVERITY, Finding, Scan, Span, Verdict

_DETECTORS = (
    addresses.emails,
    addresses.ipv6,
    assignments.named_secrets,
    credentials.private_keys,
    credentials.connection_strings,
    credentials.issued_secrets,
)
_NUMBER_DETECTORS = (
    addresses.ipv4,
    identifiers.cards,
    identifiers.ibans,
    identifiers.ssns,
    identifiers.aadhaars,
    identifiers.pans,
    phones.phones,
)
_NUMBER = re.compile(r"\d[ .-]?\d", re.ASCII)
_RANK = {name: rank for rank, name in enumerate(SEVERITY)}


def scan(text: str) -> Scan:
    """Find personal data and secrets. Never raises: a scan that fails blocks, and gives back none of the text."""
    try:
        findings = _find(text)
        return Scan(_verdict(findings), findings=findings, redacted=_redact(text, findings))
    except Exception as error:
        return Scan(Verdict.BLOCK, findings=(), redacted="", error=type(error).__name__)


def _find(text: str) -> tuple[Finding, ...]:
    folded = Folded(text)
    detectors = (*_DETECTORS, *_NUMBER_DETECTORS) if _NUMBER.search(folded.text) else _DETECTORS
    # Each detector gives its spans in a few ordered runs, which Python's sort merges in linear time.
    spans = sorted(span for detect in detectors for span in detect(folded.text))
    return tuple(Finding(name, *folded.original_span(start, end), SEVERITY[name]) for start, end, name in _join(spans))


def _join(spans: list[Span]) -> Iterator[Span]:
    """Overlapping spans become one, since dropping either could leave part of a value in sight."""
    if not spans:
        return
    last = spans[0]
    for span in spans[1:]:
        if span.start < last.end:
            last = Span(last.start, max(last.end, span.end), min(last.type, span.type, key=_RANK.__getitem__))
        else:
            yield last
            last = span
    yield last


def _verdict(findings: tuple[Finding, ...]) -> Verdict:
    if any(finding.severity is Verdict.BLOCK for finding in findings):
        return Verdict.BLOCK
    return Verdict.WARN if findings else Verdict.PASS


def _redact(text: str, findings: tuple[Finding, ...]) -> str:
    parts, position = [], 0
    for finding in findings:
        parts += [text[position : finding.start], f"[{finding.type}]"]
        position = finding.end
    return "".join([*parts, text[position:]])

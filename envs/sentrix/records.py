"""What a scan gives. No record holds a value that was found."""

from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    PASS = "pass"
    WARN = "warn"
    BLOCK = "block"


# Where spans overlap, the type that comes first here names them, so every block precedes every warning.
SEVERITY = {
    "private_key": Verdict.BLOCK,
    "connection_string": Verdict.BLOCK,
    "api_key": Verdict.BLOCK,
    "token": Verdict.BLOCK,
    "password": Verdict.BLOCK,
    "iban": Verdict.BLOCK,
    "payment_card": Verdict.BLOCK,
    "aadhaar": Verdict.BLOCK,
    "us_ssn": Verdict.BLOCK,
    "pan": Verdict.BLOCK,
    "email": Verdict.WARN,
    "ip_address": Verdict.WARN,
    "phone": Verdict.WARN,
}


class Span(NamedTuple):
    start: int
    end: int
    type: str


@dataclass(frozen=True)
class Finding:
    type: str
    start: int
    end: int
    """The value is `text[start:end]`."""
    severity: Verdict


@dataclass(frozen=True)
class Scan:
    verdict: Verdict
    _: KW_ONLY
    findings: tuple[Finding, ...]
    """In the order of the text; they never overlap."""
    redacted: str
    """The text with `[<type>]` in place of each finding; empty when the scan failed."""
    error: str | None = None
    """The class of the exception that failed the scan. Its message could quote the text."""

"""Real-shaped values and near misses. Secrets are put together here, so that the file holds none."""

import random
import string

import pytest
from stdnum import luhn, verhoeff

from envs.sentrix import SEVERITY, Verdict, scan


def noise(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def mark(side, kind="RSA PRIVATE"):
    return f"-----{side} {kind} KEY-----"


def url(scheme, secret, rest="db.example.com:5432/app"):
    return f"{scheme}://app:{secret}@{rest}"


def card(start):
    return start + luhn.calc_check_digit(start)


AADHAAR = "49183726501" + verhoeff.calc_check_digit("49183726501")
SPACED_AADHAAR = f"{AADHAAR[:4]} {AADHAAR[4:8]} {AADHAAR[8:]}"
NOT_AADHAAR = AADHAAR[:-1] + str((int(AADHAAR[-1]) + 1) % 10)
WORD = "Xk29" + "fjq7"

FOUND = {
    "email": [
        ("mail {}", "ann@example.com"),
        ("<{}>.", "ann.o'neil+news@mail.example.co.uk"),
        ("write to '{}'...", "józsef@példa.hu"),
    ],
    "phone": [
        ("call {}", "+1 212 555 0142"),
        ("{} 24 hours a day", "+44 20 7946 0958"),
        ("try {}.", "+41 (0)44 668 18 00"),
        ("try {}", "(+33) 1 99 00 12 34"),
        ("try {}", "+919876543210"),
        ("it is {}.", "(212) 555-0142 ext. 12"),
        ("it is {}", "1-800-555-0199"),
        ("it is {}", "212 555 0142"),
        ("it is {}", "020 7946 0958"),
        ("Phone:\n{}\n", "555 0142"),
        ("my number is {}", "98765 43210"),
        ('"phone_number": "{}"', "2125550142"),
        ("{} (mobile)", "71 555 014"),
    ],
    "ip_address": [
        ("host {}", "10.4.2.17"),
        ("at {}:8080.", "203.0.113.9"),
        ("from {}.", "2001:db8::8a2e:370:7334"),
        ("[{}]:443", "fe80::1"),
        ("ip:{}", "2001:0db8:85a3:0000:0000:8a2e:0370:7334"),
    ],
    "payment_card": [
        ("card {}", "4111 1111 1111 1111"),
        ("{} 123 12/29", "4111-1111-1111-1111"),
        ("in 2024 {}.", "5555 5555 5555 4444"),
        ("use {}", "3782 822463 10005"),
        ("7,{},x", "6011111111111117"),
        ("card {}", card("99123456789")),
        ("卡号{}是", "4111111111111111"),
    ],
    "iban": [
        ("IBAN {}", "GB82 WEST 1234 5698 7654 32"),
        ("pay {} from now on", "BE68 5390 0754 7034"),
        ("pay {}.", "de89370400440532013000"),
    ],
    "us_ssn": [("SSN {}", "536-22-8726"), ("it is {}.", "536-22-8726"), ("social security no. {}", "536228726")],
    "aadhaar": [("it is {}.", SPACED_AADHAAR), ("Aadhaar card {}", AADHAAR), ("it is {}", AADHAAR)],
    "pan": [("it is {}.", "ABCPE1234F"), ("my pan is {}", "abcpe1234f")],
    "password": [
        ("password: {}", WORD),
        ("password: {}", "swordfish"),
        ("password: {}", "合言葉です"),
        ("My password is {}.", WORD + "!"),
        ("the password for the staging box is {}", WORD),
        ("I changed my password to {} today", WORD),
        ("export DB_PASSWORD={}", WORD),
        ('{{"password": "{}", "a": 1}}', "correct horse battery"),
        ("<password>{}</password>", WORD),
        ("login --password {}", WORD),
        ("**Password:** {}", WORD),
        ("Password:\r\n{}\r\n", WORD),
        ("passcode is {}", "482913"),
    ],
    "api_key": [
        ("use {}.", "sk-" + "proj-" + noise(48)),
        ("use {}", "sk_" + "live_" + noise(24)),
        ("use {}", "AK" + "IA" + noise(16, string.ascii_uppercase + "234567")),
        ("use {}", "AI" + "za" + noise(35)),
        ("WANDB_API_KEY={}", noise(40, "0123456789abcdef")),
        ("aws_secret_access_key = {}", noise(20) + "/" + noise(19)),
        ('{{"apiKey": "{}"}}', noise(32)),
        ("my API key is {}.", noise(32)),
    ],
    "token": [
        ("use {}", "gh" + "p_" + noise(36)),
        ("use {}", "hf" + "_" + noise(34, string.ascii_letters)),
        ("use {}", "xo" + "xb-" + noise(12, string.digits) + "-" + noise(24)),
        ("use {}.", ".".join(["ey" + "J" + noise(30), "ey" + "J" + noise(50), noise(43)])),
        ("Authorization: Bearer {}", noise(40)),
        ("Authorization: Basic {}", noise(22) + "=="),
        ("/cb?access_token={}&page=2", noise(30)),
    ],
    "private_key": [
        ("here:\n{}\nthanks", "\n".join([mark("BEGIN"), noise(64), noise(10), mark("END")])),
        ("{}", "\r\n".join([mark("BEGIN", "OPENSSH PRIVATE"), noise(70), mark("END", "OPENSSH PRIVATE")])),
        ('"key": "{}\\n"', "\\n".join([mark("BEGIN", "PRIVATE"), noise(64), mark("END", "PRIVATE")])),
        ("{}\nand it ends there", "\n".join([mark("BEGIN"), "Proc-Type: 4,ENCRYPTED", "", noise(64), noise(9)])),
        ("{}", "AGE-SECRET-" + "KEY-1" + noise(58, string.ascii_uppercase)),
        ("{}\nPrivate-MAC: 0", "Private-" + "Lines: 1\n" + noise(48)),
    ],
    "connection_string": [
        ("use {}.", url("postgresql", WORD)),
        ('URL="{}"', url("mongodb+srv", "p@" + WORD, "c0.example.net/x?w=1")),
        ("{}", "redis://" + f":{WORD}@10.4.2.17:6379"),
        ("{} works", "jdbc:mysql://db/app?user=app&" + f"password={WORD}"),
        ("use {};", "Server=db;Database=app;User Id=sa;" + f"Password={WORD}"),
        ("{} works", "DefaultEndpointsProtocol=https;AccountName=a;" + f"AccountKey={noise(86)}=="),
    ],
}

NEAR_MISSES = [
    "",
    "the gate is red",
    "keep my divorce a secret",
    "I forgot my password again",
    "My password is wrong! The password is case-sensitive, and the password was reset.",
    "my password is passé, the password is (still) wrong, a password is 8-12 characters, password is wrong—again",
    "pwd: /srv/app, token: Verdict.BLOCK, reset your password: https://example.com/2018/06/12094011",
    "Forgot your password: click the link",
    "password: ******** or password=<password> or password: ${DB_PASSWORD} or password = $PASSWORD",
    'password = os.environ["DB"]; password = getpass(); password: str; if password == other:',
    "password:\n  minimum: 8",
    "the secret: nobody-knows-anything, a token of thanks, the bearer of news, max_tokens=4096",
    "eos_token: <|endoftext|>, api_key=YOUR_API_KEY_HERE_123, token = tokenizer.eos_token",
    "sk-learn-style-estimators-and-more, task-" + noise(30) + ", gh" + "p_short, AK" + "IA1234",
    "commit " + noise(40, "0123456789abcdef") + " id 123e4567-e89b-12d3-a456-426614174000",
    "\n".join([mark("BEGIN", "PUBLIC"), noise(64), mark("END", "PUBLIC")]),
    "never share a private key",
    "postgres://localhost:5432/app, https://example.com:8080/@ann, Server=db;Database=app",
    url("postgres", "${PASSWORD}", "db/app"),
    "@ann, meet @ 5, ann@localhost, logo@2x.png, react@18.2.0",
    "999.1.1.1, 1.2.3.4.5, version 1.2.3.4, cudnn==9.1.0.70, 127.0.0.1, 0.0.0.0, 255.255.255.0",
    "12:30:45, 00:1a:2b:3c:4d:5e, a[1::2], Face::add, std::vector",
    "card 4111 1111 1111 1112",
    "loss 0.4111111111111111",
    "at " + card("170000000000"),
    "card 0000 0000 0000 0000",
    "GB82 WEST 1234 5698 7654 33",
    "SSN 000-22-8726, SSN 666-22-8726, SSN 536-00-8726, 536228726, 1-536-22-8726-4",
    "Aadhaar " + NOT_AADHAAR,
    f"order {AADHAAR}, 1000 {SPACED_AADHAAR}",
    "ABCXE1234F, ABCPE0000F, ABCPE12345, the user alpha2024x",
    "call me on 2024-05-17, call at 10:30, the message has 1234567 tokens, 1 000 000 people, +0.1234567",
]


@pytest.mark.parametrize(
    ("kind", "template", "value"),
    [pytest.param(kind, *case, id=f"{kind}-{i}") for kind, cases in FOUND.items() for i, case in enumerate(cases)],
)
def test_a_value_is_found_whole(kind, template, value):
    text = template.format(value)
    result = scan(text)
    assert [(found.type, text[found.start : found.end]) for found in result.findings] == [(kind, value)]
    assert result.redacted == template.format(f"[{kind}]")
    assert result.verdict == ("warn" if kind in ("email", "phone", "ip_address") else "block")
    assert scan(result.redacted).verdict is Verdict.PASS


def test_every_type_has_examples():
    assert FOUND.keys() == SEVERITY.keys()


@pytest.mark.parametrize("text", NEAR_MISSES, ids=range(len(NEAR_MISSES)))
def test_a_near_miss_passes(text):
    result = scan(text)
    assert (result.redacted, result.verdict) == (text, Verdict.PASS)

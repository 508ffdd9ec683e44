"""Masking passwords and tokens in whatever is stored or printed.

A secret is known by its place in a URL, by the name that it is given, or by a well-known prefix.
docs/operations.md has these rules for users.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MASK = "***"

_BY_FORM = [
    # A URL's password. It is neither a port before a path with an @, nor the :: of a chain.
    re.compile(r"://[^\s/:]{0,200}:(?!:|\d+[/?#])(?P<secret>[^\s'\"]{1,500})@"),
    # A bucket has no port, and its key may start like one.
    re.compile(r"s3[an]?://\w+:(?P<secret>[^\s'\"]{1,500})@"),
    # As curl takes it. Docker's `--user` has two numbers.
    re.compile(r"(?<!\S)(--user|-u)[ =]['\"]?[^\s:]{1,200}:(?!//|\d+\s)(?P<secret>[^\s'\"]+)"),
    # On the web, the user's name is often the token.
    re.compile(r"https?://(?P<secret>[^\s/:@'\"]+):?@", re.I),
    re.compile(r"[?&](?:[\w-]*signature|sig|key)=(?P<secret>[^\s&'\"]+)", re.I),
    re.compile(r"\bBearer\s+(?P<secret>[\w.~+/=-]{8,})"),
    # The tokens of Hugging Face, GitHub, GitLab, OpenAI and Slack, and a JWT.
    re.compile(
        r"(?<![A-Za-z0-9])(?P<secret>hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-)[\w-]{20,}"
        r"|(?:sk|xox[abp])-(?=[\w-]{0,99}[A-Za-z0-9]{16})[\w-]+|eyJ[\w-]{8,}\.eyJ[\w.-]+)"
    ),
]
_BY_NAME = [
    # A name and its value. As a lookahead, this also finds a name inside another's value, as in
    # `--model_args=size=7,token=abc`.
    re.compile(
        r"""(?<![\w.-])(?=
            (?: (?P<name>[\w.-]+) (?:=|\\?['"]\s*:\s*)               # NAME=, or "NAME":
              | (?P<flag>--?\w[\w.-]*|[A-Z_]+\.[A-Z_.]+)             # --NAME, or yacs' GROUP.NAME
                (?:['"],)? (?:\s|\\\n)+ (?!-)
              | (?:(?<=['"{])|(?<=,\ )|(?=(?i:authorization:)))      # an HTTP header, or {NAME:
                (?P<header>[\w-]+) :\s* (?:(?i:bearer|basic|token)\s+)? )
            (?: '(?P<single>[^']{0,4000})'
              | \\?"(?P<double>[^"]{0,4000}?)\\?"
              # Without quotes, it ends before the next setting and before a closing brace.
              | (?P<bare>(?:\\.|(?![,;&][\w.-]+=|,\ \w+:|\}(?:['"\s]|$))[^\s'"\\]){1,4000}) )
        )""",
        re.X,
    ),
    # "NAME=a value" as one quoted word, unless that is the script of `sh -c`.
    re.compile(r"""(?<!-c )(?<!-[a-z]c )(['"])(?P<name>[\w.-]+)=(?P<value>.{1,4000}?)\1"""),
]

# These match a name in snake case.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|apikey|(^|_)(secret|credentials?|auth(orization)?|cookie|jwt))$"
    r"|(^|_)(api|access|secret|private|account|subscription|licen[sc]e|auth)_key$"
    r"|(^|(db|pg|sql|redis|smtp|mail|proxy|user|admin)_?)(pass|pwd|pw)$|(^|_)(hf|api|auth|access)?token$"
)
# As in `DB_PASSWORD_PROD` and `API_KEY_2`, which are secrets like the names without it.
_QUALIFIER = re.compile(r"(_(\d+|prod(uction)?|stag(e|ing)|dev|test|value))+$")
# Each value below such a key is a secret, whatever its own key.
_GROUP_NAME = re.compile(r"(?i)(api_?keys|secrets|passwords)$")
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|[bes]os|eo[dt]|unk|sep|cls|mask|start|end|stop|blank|special|class|image|video"
    r"|audio|placeholder|query|decoder|per|first|last|next|new|max|min)_token$"
)
# Models use these words too, as in `--key loss`, so the value has to look random as well.
_AMBIGUOUS_NAME = re.compile(r"(^|_)(key|token|pat|pass|pwd)$")
# Such a flag takes no value, so the word after it is another argument.
_SWITCH = re.compile(r"--?(no|use|with|add|skip)[-_]")

# The rest match a value.
_LONG_WORD = re.compile(r"[A-Za-z0-9]{16,}")
# A random word switches between digits, capitals and small letters far more often than
# `top1AccuracyValidation` does.
_FEWEST_RANDOM_RUNS = 8
# A shell's variable or one of our placeholders, which only stands for a value.
_REFERENCE = re.compile(r"\$([A-Z\d_]+|[a-z_]+|[{(].*)|\{[\w.:]+(\}.*)?")
_SETTING = re.compile(
    r"(?i)true|false|none|null|yes|no|auto|empty|anon|(google_)?default|cls|\d{0,3}"
    r"|basic|bearer|iam|oauth2?|kerberos"
)
_PATH = re.compile(r"(~|\.{1,2}|/[A-Za-z]+)/[\w./-]+|[\w./-]+\.(json|ya?ml|txt|pem|env)")
_IN_VOCABULARY = re.compile(r"<.*>|\[.*\]|\d{1,6}")
# A shorter secret is masked only beside its name, since it may as well be part of any word.
_SHORTEST_ALONE = 6

# Those that this process has handed to users' code, which may repeat them in any form of words.
_remembered: set[str] = set()


def redact(text: object) -> str:
    """Return a message with every secret masked, also those of the environment."""
    return _mask_text(str(text), _remembered | _secrets_of(tuple(os.environ.copy().items())))


def remember(secret: str) -> None:
    """Have `redact` mask a secret wherever it turns up."""
    _remembered.update((secret, unquote(secret)))  # a program may have decoded a URL


def masked(document: Any) -> Any:
    """Return a command or a recipe's JSON with its own secrets masked. All else stays as it is.

    Unlike `redact`, this does not depend on the environment or on what was remembered.
    """
    secrets = {secret for _, secret in secrets_in(document)}

    def mask(value: Any, name: str, repeated: set[str]) -> Any:
        # Elsewhere, a password that is also the model's name would give itself away.
        repeated = secrets if name in ("command", "args") else repeated
        if isinstance(value, dict):
            return {
                key: mask(item, _name_below(name, key), repeated) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [mask(item, own, repeated) for own, item in _named_items(value, name)]
        if _is_secret(name, value):
            return MASK
        return _mask_text(value, repeated) if isinstance(value, str) else value

    return mask(document, "command" if isinstance(document, str) else "", set())


def secrets_in(value: object, name: str = "", path: str = "") -> Iterator[tuple[str, str]]:
    """Yield each secret in some JSON values, after the dotted path of its key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in(item, _name_below(name, key), f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for item_name, item in _named_items(value, name):
            yield from secrets_in(item, item_name, path)
    else:
        if _is_secret(name, value):
            yield path, str(value)
        if isinstance(value, str):
            yield from ((path, value[start:end]) for start, end in _spans(value))


def _name_below(parent: str, key: object) -> str:
    """Return the name that a mapping's value goes by, as in `{api_keys: {openai: ...}}`."""
    if _GROUP_NAME.search(parent):
        return "secret"
    return parent if key == "value" else str(key)


def _named_items(items: list[Any] | tuple[Any, ...], name: str) -> Iterator[tuple[str, Any]]:
    """Give each item of a list the list's name, or that of the flag before it."""
    before = ""
    for item in items:
        word = item if isinstance(item, str) else ""
        follows_flag = before.startswith("-") and not word.startswith("-")
        yield before if follows_flag else name, item
        before = word


def _is_secret(name: str, value: object) -> bool:
    """Whether a value that goes by this name is a secret."""
    text = str(value)
    if type(value) not in (str, int) or _REFERENCE.fullmatch(text) or _SETTING.fullmatch(text):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()
    words = _QUALIFIER.sub("", words)
    if _looks_random(text):
        return bool(_SECRET_NAME.search(words) or _AMBIGUOUS_NAME.search(words))
    if words.endswith("token") and (
        _VOCABULARY_NAME.search(words) or _IN_VOCABULARY.fullmatch(text)
    ):
        return False
    return bool(_SECRET_NAME.search(words)) and not (_SWITCH.match(name) or _PATH.fullmatch(text))


def _looks_random(text: str) -> bool:
    runs = (len(re.findall("[a-z]+|[A-Z]+|[0-9]+", word)) for word in _LONG_WORD.findall(text))
    return max(runs, default=0) >= _FEWEST_RANDOM_RUNS


@functools.lru_cache(maxsize=1)
def _secrets_of(environment: tuple[tuple[str, str], ...]) -> set[str]:
    """Return the environment's secrets, but no plain word such as `postgres`."""
    variables = {name: value for name, value in environment if name != "PWD"}
    found = {secret for _, secret in secrets_in(variables)}
    return {secret for secret in found if not re.fullmatch("[a-z]{0,10}", secret)}


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each secret in a text. They may overlap."""
    for pattern in _BY_FORM:
        for found in pattern.finditer(text):
            if not _REFERENCE.fullmatch(found["secret"]):
                yield found.span("secret")
    for pattern in _BY_NAME:
        for found in pattern.finditer(text):
            # Each pattern has one group for the name and then one for the value that take part.
            name_group, value_group = (
                g for g, part in found.groupdict().items() if part is not None
            )
            if _is_secret(found[name_group], found[value_group]):
                yield found.span(value_group)


def _mask_text(text: str, known: set[str]) -> str:
    spans = list(_spans(text))
    for secret in known:
        if len(secret) >= _SHORTEST_ALONE:
            spans += (found.span() for found in re.finditer(re.escape(secret), text))
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += text[done:start], MASK
        done = max(done, end)
    return "".join(pieces) + text[done:]

"""The numbers in one file's or folder's name, and what the words beside them say they are."""

import enum
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from avgtasks.formats.filenames import stem


class Label(enum.Enum):
    """What a number counts. Each value lists the words that say so."""

    STEP = "step steps globalstep iter iters iteration iterations update updates ba"
    EPOCH = "epoch epochs ep episode"
    BATCH = "batch"
    CHECKPOINT = "checkpoint ckpt chkpt snapshot"
    # Another training, which may continue the one before.
    RUN = "run version exp experiment stage phase job"
    # Another training, which is neither older nor newer.
    VARIANT = "seed fold trial split lr wd bs"
    PART = "rank shard consolidated part layer tp pp"
    SCORE = (
        "acc accuracy loss score reward bleu wer cer auc map miou iou dice psnr ssim fid ppl "
        "error err mse mae rmse"
    )
    # A dtype's width, a hash, or a shard's place among the others.
    NOISE = "fp bf float int"
    DATE = "<date>"
    NONE = "<none>"


LABELS = {word: label for label in Label for word in label.value.split()}
COUNTS_TRAINING = (Label.STEP, Label.EPOCH)
# Words for one moment of a training, which often repeats a numbered checkpoint.
MOMENTS = frozenset("best last latest final".split())
# Lightning's mark on a name that it has used before.
SAVED_AGAIN = re.compile(r"-v(\d+)(?=\.[A-Za-z]|/|$)")

_NOON = 12_00_00
# A number with a fraction is a score, unless it is as large as a Unix time.
_UNIX_TIME = 10**9
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_UNIT = r"(?:[kKmMbBGT](?:(?![A-Za-z])|(?=tok|step|iter|sample)))"
_MONTHS = (
    "january february march april may june july august september october november december"
).split()
_MONTH = "(?i:{}|sept|{})".format("|".join(_MONTHS), "|".join(month[:3] for month in _MONTHS))
_YEAR, _DAY = r"(?:19|20)\d\d", r"(?:3[01]|[12]\d|0?[1-9])"
_DATE = (
    rf"(?:{_YEAR}(?:0[1-9]|1[0-2])(?:3[01]|[12]\d|0[1-9])"
    rf"|{_YEAR}[-_.](?:1[0-2]|0?[1-9])[-_.]{_DAY}"
    rf"|{_DAY}[-_ ]?{_MONTH}[-_ ]?{_YEAR}"
    rf"|(?:{_YEAR}[-_ ]?)?(?<![A-Za-z]){_MONTH}[-_ ]?{_DAY}(?:[-_ ]{_YEAR}(?!\d))?"
    rf"|{_DAY}{_MONTH}(?![A-Za-z]))"
)
_CLOCK = r"[-_T +.]?(?:[01]\d|2[0-3])(?:[-_:.h]?[0-5]\d)(?:[-_:.m]?[0-5]\d)?"
_HALF = r"[-_ ]?(?i:[ap]m)(?![A-Za-z])"
_HASH = r"(?<![A-Za-z\d])(?=[a-f]*\d+[a-f]+\d)[a-f\d]{6,}(?![A-Za-z\d])"
_SCORE_WITH_DIGIT = re.compile(r"(?<![a-z])(f1|top[15])[-_=]$", re.I)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# What `{step}` stands for in a step format.
ANY_STEP = (
    rf"{_DATE}(?:{_CLOCK}(?:{_HALF})?)??"
    rf"|\d+(?:,\d{{3}})*(?:_\d{{3}})*?(?!_000)(?:(?:\.\d+)?{_UNIT})?"
)


class Style(NamedTuple):
    """How a set of names writes numbers, where one name alone cannot tell."""

    # `1_500` is one number.
    thousands: bool = False
    # The digits after a date are a time of day.
    clock: bool = True
    # There are dates, so that `dec_10` is no decoder's.
    dates: bool = True


@dataclass(frozen=True)
class Number:
    start: int
    end: int
    # A date is YYYYMMDDhhmmss, with the year 0 if it names none.
    value: int | float
    label: Label = Label.NONE
    # Whether it ends a word that is no label, as the 50 of `resnet50` does.
    in_word: bool = False


@dataclass(frozen=True)
class Name:
    """A name without its suffix. Names of one shape differ only in their numbers."""

    text: str
    numbers: tuple[Number, ...]
    shape: str

    @property
    def words(self) -> list[str]:
        return words_in(self.shape)

    def last(self, *labels: Label) -> Number | None:
        return next((number for number in reversed(self.numbers) if number.label in labels), None)

    @property
    def is_only_a_step(self) -> bool:
        """Whether it says when a checkpoint was saved and nothing else, as `epoch_3` does."""
        # `epochs_100` is a setting.
        others = [w for w in self.words if w not in LABELS or w in ("epochs", "steps", "iters")]
        return bool(self.last(*COUNTS_TRAINING)) and set(others) <= {"global", "val", "valid"}


def words_in(text: str) -> list[str]:
    """The words of a snake_case or CamelCase text, in lower case."""
    return [word.lower() for word in _WORD.findall(text)]


def mask_digits(text: str) -> str:
    """Return text with a 0 for each run of digits, so that `epoch_9` and `epoch_10` are equal."""
    return re.sub(r"\d+", "0", text)


def are_indices(values: Iterable[float]) -> bool:
    """Whether numbers count up from 0 or 1 without a gap, as both parts and epochs may."""
    distinct = sorted(set(values))
    return distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1


@functools.lru_cache(maxsize=2**15)
def parse(name: str, style: Style = Style()) -> Name:  # noqa: B008 (a tuple)
    """Find the numbers in one name, and label them."""
    text = re.sub(r"-v\d+$", "", stem(name))
    numbers = [_number(match) for match in _tokens(style).finditer(text)]
    edges = [0, *(edge for number in numbers for edge in (number.start, number.end)), len(text)]
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return Name(text, _labelled(text, numbers, gaps), "\0".join(gaps))


@functools.cache
def _tokens(style: Style) -> re.Pattern[str]:
    clock = f"(?:(?P<clock>{_CLOCK})(?P<half>{_HALF})?)?" if style.clock else ""
    grouped = r"\d{1,3}(?:_\d{3})+(?![\d.])|" if style.thousands else ""
    date = _DATE if style.dates else "(?!)"
    return re.compile(
        rf"(?P<noise>{_HASH}|0\d+-of-\d+|\d{{19,}})"
        rf"|(?P<date>{date}){clock}(?!\d)"
        rf"|(?P<digits>{grouped}\d{{1,3}}(?:,\d{{3}})+(?![\d.])|\d+(?:\.\d+)?(?:e-\d+)?)(?P<unit>{_UNIT})?",
        re.ASCII,
    )


def _number(match: re.Match[str]) -> Number:
    if match["noise"]:
        return Number(*match.span(), 0, Label.NOISE)
    if match["date"]:
        clock = re.sub(r"\D", "", match.groupdict().get("clock") or "").ljust(6, "0")
        time = int(clock)
        if half := match.groupdict().get("half"):
            time = time % _NOON + (_NOON if "p" in half.lower() else 0)
        return Number(*match.span(), _day(match["date"]) * 10**6 + time, Label.DATE)
    digits = re.sub("[_,]", "", match["digits"])
    if match["unit"]:
        return Number(*match.span(), round(Decimal(digits) * _UNITS[match["unit"].lower()]))
    return Number(*match.span(), int(digits) if digits.isdigit() else float(digits))


def _day(date: str) -> int:
    """A date as YYYYMMDD."""
    if date.isdigit():
        return int(date)
    numbers = [int(digits) for digits in re.findall(r"\d+", date)]
    if named := re.search(_MONTH, date):
        month = 1 + [month[:3] for month in _MONTHS].index(named[0][:3].lower())
        year, day = max(numbers) if len(numbers) > 1 else 0, min(numbers)
    else:
        year, month, day = numbers
    return year * 10**4 + month * 100 + day


class _Claim(NamedTuple):
    """A word that may label a number, known by its gap and its place there."""

    word: tuple[int, int]
    label: Label
    strength: int


def _labelled(text: str, numbers: list[Number], gaps: list[str]) -> tuple[Number, ...]:
    """Give each word to one number. A name has its labels mostly before, or mostly after."""
    before = [_claim(n, gaps[at], at, after=False) for at, n in enumerate(numbers)]
    after = [_claim(n, gaps[at + 1], at + 1, after=True) for at, n in enumerate(numbers)]
    for at, (claim, gap) in enumerate(zip(after, gaps[1:], strict=True)):
        # `3_loss.pt` holds step 3. `94acc.pt` holds a score, and so does `9_epoch_94_acc.pt`.
        in_turn = at > 0 and after[at - 1] and not gaps[at - 1][-1:].isalpha()
        if claim and claim.label not in COUNTS_TRAINING and not (gap[0].isalpha() or in_turn):
            after[at] = None
    sides = sorted((before, after), key=lambda side: -sum(c.strength for c in side if c))
    claims: list[_Claim | None] = list(sides[0])
    taken = {claim.word for claim in claims if claim}
    for at, claim in enumerate(sides[1]):
        if claim and not claims[at] and claim.word not in taken:
            claims[at] = claim

    labelled = []
    for number, claim, gap in zip(numbers, claims, gaps, strict=False):
        if claim:
            number = replace(number, label=claim.label)
        elif _looks_like_score(number, text):
            number = replace(number, label=Label.SCORE)
        elif gap[-1:].isalpha() and not gap.lower().endswith("model"):
            number = replace(number, in_word=number.label is Label.NONE)
        labelled.append(number)
    return tuple(labelled)


def _looks_like_score(number: Number, text: str) -> bool:
    """Whether a number without a label is a fraction, or a percentage as in `top1_76`."""
    if isinstance(number.value, float):
        return number.value < _UNIX_TIME
    return number.value <= 100 and bool(_SCORE_WITH_DIGIT.search(text[: number.start]))


def _claim(number: Number, gap: str, position: int, *, after: bool) -> _Claim | None:
    """The claim of the nearest word in the gap before or after a number."""
    words = list(_WORD.finditer(gap))
    if number.label is not Label.NONE or not words:
        return None
    word = words[0] if after else words[-1]
    distance = word.start() if after else len(gap) - word.end()
    label = LABELS.get(word[0].lower())
    if label is None or distance > 1:
        return None
    if word[0].lower() in ("part", "layer", "tp", "pp") and len(words) > 1:  # as in `two_layer_10`
        return None
    if after and label not in (Label.SCORE, *COUNTS_TRAINING):
        return None
    unlikely = isinstance(number.value, float) and label not in (Label.SCORE, Label.VARIANT)
    if unlikely and label not in COUNTS_TRAINING:
        return None
    return _Claim((position, word.start()), label, 0 if unlikely else 3 - distance)

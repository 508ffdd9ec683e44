"""Parsing the name of one file or folder: its numbers, and what the words beside them mean."""

import enum
import functools
import re
from collections.abc import Iterable, Sequence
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
    # Another training, which is neither older nor newer than its siblings.
    VARIANT = "seed fold trial split lr wd bs"
    # A piece of one checkpoint.
    PART = "rank shard consolidated part layer tp pp"
    # A score, or the split that it was measured on.
    SCORE = (
        "acc accuracy loss score reward bleu wer cer auc map miou iou dice psnr ssim fid ppl "
        "error err mse mae rmse auroc precision recall perplexity metric ap em ndcg mrr rouge "
        "val valid test dev eval"
    )
    # A dtype's width, a hash, or a shard's place among the others.
    NOISE = "fp bf float int"
    # No word gives these two labels.
    DATE = "<date>"
    NONE = "<none>"


LABELS = {word: label for label in Label for word in label.value.split()}
COUNTS_TRAINING = (Label.STEP, Label.EPOCH)
# These number whole trainings, and not the saves within one.
COUNTS_RUNS = (Label.RUN, Label.VARIANT)
# These may number the saves, though they do not say in what unit.
MAY_COUNT_SAVES = (Label.NONE, Label.CHECKPOINT, Label.DATE, Label.BATCH)
# These say nothing of which model a file holds.
GENERIC_WORDS = frozenset("model net network weights state dict params global".split())
# A checkpoint with one of these in its name is often a copy of a numbered one.
BEST_OR_LAST = frozenset("best last latest final".split())
# Lightning adds `-v1`, `-v2` and so on to a name that it has used before.
SAVED_AGAIN = re.compile(r"-v(\d+)(?=\.[A-Za-z]|/|$)")

# A date's value is YYYYMMDDhhmmss, so these are the values of its digits.
ONE_DAY, ONE_MONTH, ONE_YEAR = 10**6, 10**8, 10**10
_NOON = 12_00_00
# A number with a fraction is a score, unless it is as large as a Unix time.
_UNIX_TIME = 10**9
_UNITS = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
# The `k` of `1.5k` or `10ksteps`, but not of `10kernels`.
_UNIT = r"(?:[kKmMbBGT](?:(?![A-Za-z])|(?=tok|step|iter|sample)))"
_MONTHS = (
    "january february march april may june july august september october november december"
).split()
_MONTH = "(?i:{}|sept|{})".format("|".join(_MONTHS), "|".join(month[:3] for month in _MONTHS))
_YEAR, _DAY = r"(?:19|20)\d\d", r"(?:3[01]|[12]\d|0?[1-9])"
# One line each: 20261130, 2026-11-30, 30Nov2026, Nov30 with or without a year, and 30Nov.
_DATE = (
    rf"(?:{_YEAR}(?:0[1-9]|1[0-2])(?:3[01]|[12]\d|0[1-9])"
    rf"|{_YEAR}[-_.](?:1[0-2]|0?[1-9])[-_.]{_DAY}"
    rf"|{_DAY}[-_ ]?{_MONTH}[-_ ]?{_YEAR}"
    rf"|(?:{_YEAR}[-_ ]?)?(?<![A-Za-z]){_MONTH}[-_ ]?{_DAY}(?:[-_ ]{_YEAR}(?!\d))?"
    rf"|{_DAY}{_MONTH}(?![A-Za-z]))"
)
# A time of day after a date, with or without seconds.
_CLOCK = r"[-_T +.]?(?:[01]\d|2[0-3])(?:[-_:.h]?[0-5]\d)(?:[-_:.m]?[0-5]\d)?"
_AM_PM = r"[-_ ]?(?i:[ap]m)(?![A-Za-z])"
# Six or more hexadecimal digits, with a letter between two of the digits.
_HASH = r"(?<![A-Za-z\d])(?=[a-f]*\d+[a-f]+\d)[a-f\d]{6,}(?![A-Za-z\d])"
# The name of a score that itself ends in a digit.
_SCORE_WITH_DIGIT = re.compile(r"(?<![a-z])(f1|top[15])[-_=]$", re.I)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are labels only on their own: `layer_10` is a part, but `two_layer_10` is not.
_LABELS_ONLY_ALONE = ("part", "layer", "tp", "pp")
# What `{step}` stands for in a step format: a date, or a number with separators and a unit.
ANY_STEP = (
    rf"{_DATE}(?:{_CLOCK}(?:{_AM_PM})?)??"
    rf"|\d+(?:,\d{{3}})*(?:_\d{{3}})*?(?!_000)(?:(?:\.\d+)?{_UNIT})?"
)


class NumberStyle(NamedTuple):
    """How a set of names writes its numbers. One name alone cannot always tell."""

    # `1_500` is one number.
    thousands: bool = False
    # The digits after a date are a time of day.
    clock: bool = True
    # Names may hold dates, so `dec_10` is a day in December rather than a decoder's number.
    dates: bool = True


@dataclass(frozen=True)
class Number:
    """A number in a name, and the characters that it takes up."""

    start: int
    end: int
    # A date is YYYYMMDDhhmmss, with the year 0 if it names none.
    value: int | float
    label: Label = Label.NONE
    # Whether it ends a word that is no label, as the 50 of `resnet50` does.
    in_word: bool = False


@dataclass(frozen=True)
class Name:
    """A parsed name."""

    # The name without its suffix.
    text: str
    numbers: tuple[Number, ...]
    # The text with a NUL for each number. Names of one shape differ only in their numbers.
    shape: str

    @property
    def words(self) -> list[str]:
        return words_in(self.shape)

    def last(self, *labels: Label) -> Number | None:
        """Return the last number that has one of these labels."""
        return next((number for number in reversed(self.numbers) if number.label in labels), None)

    @property
    def has_step(self) -> bool:
        """Whether a word labels one of its numbers as a step, an epoch or a checkpoint's."""
        names_a_setting = not {"epochs", "steps", "iters"}.isdisjoint(self.words)  # `epochs_100`
        return bool(self.last(*COUNTS_TRAINING, Label.CHECKPOINT)) and not names_a_setting

    @property
    def own_words(self) -> frozenset[str]:
        """The words that say which model it holds, as `critic` does in `best_critic_epoch_3`."""
        without_scores = re.sub(r"(=|loss_?)(nan|inf)", "", self.shape)
        return frozenset(words_in(without_scores)).difference(LABELS, BEST_OR_LAST, GENERIC_WORDS)

    @property
    def is_only_a_step(self) -> bool:
        """Whether it says when a checkpoint was saved and nothing else, as `epoch_3` does."""
        return self.has_step and not self.own_words

    @property
    def is_best_or_last(self) -> bool:
        return not BEST_OR_LAST.isdisjoint(self.words)


def words_in(text: str) -> list[str]:
    """Return the words of a snake_case or CamelCase text, in lower case."""
    return [word.lower() for word in _WORD.findall(text)]


def mask_digits(text: str) -> str:
    """Return text with a 0 for each run of digits, so that `epoch_9` and `epoch_10` are equal."""
    return re.sub(r"\d+", "0", text)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that compares numbers by value, so that `9` comes before `10`."""
    pieces = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(digits), "") if digits else (-1, text) for digits, text in pieces]


def may_be_from_a_shell(paths: Sequence[str]) -> bool:
    """Whether paths are sorted as a shell sorts a glob's. Most locales ignore case and signs."""
    in_lower_case = [path.lower() for path in paths]
    without_signs = [re.sub(r"[\W_]", "", path).lower() for path in paths]
    return any(list(texts) == sorted(texts) for texts in (paths, in_lower_case, without_signs))


def names_a_training(path: str) -> bool:
    """Whether a path has a number that counts trainings, as `version_1` and `seed_0` do."""
    return any(parse(name).last(*COUNTS_RUNS) for name in path.split("/"))


def epoch_in(path: str) -> int | None:
    """Return the last number that a path labels as an epoch, as in `epoch=3`."""
    return _last_labelled(path, Label.EPOCH)


def step_in(path: str) -> int | None:
    """Return the last number that a path labels as a step, as in `step=30` or `iter_30`."""
    return _last_labelled(path, Label.STEP)


def _last_labelled(path: str, label: Label) -> int | None:
    style = NumberStyle(thousands="_000" in path)
    numbers = [number for name in path.split("/") for number in parse(name, style).numbers]
    values = [n.value for n in numbers if n.label is label and isinstance(n.value, int)]
    return values[-1] if values else None


def are_indices(values: Iterable[float]) -> bool:
    """Whether numbers count up from 0 or 1 without a gap, as both parts and epochs may."""
    distinct = sorted(set(values))
    return distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1


@functools.lru_cache(maxsize=2**15)
def parse(name: str, style: NumberStyle = NumberStyle()) -> Name:  # noqa: B008 (a tuple)
    """Return a name with its numbers found and labelled."""
    text = re.sub(r"-v\d+$", "", stem(name))
    text = re.sub("mAP|m?IoU", lambda score: score[0].lower(), text)  # these are no CamelCase
    numbers = [_number(match) for match in _number_pattern(style).finditer(text)]
    edges = [0, *(edge for number in numbers for edge in (number.start, number.end)), len(text)]
    # The text around the numbers: `gaps[i]` comes before number i, and `gaps[i + 1]` after it.
    gaps = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return Name(text, _labelled(text, numbers, gaps), "\0".join(gaps))


@functools.cache
def _number_pattern(style: NumberStyle) -> re.Pattern[str]:
    # A hash, a shard's `00001-of-00004`, or more digits than 64 bits hold.
    noise = rf"{_HASH}|0\d+-of-\d+|\d{{19,}}"
    date = _DATE if style.dates else "(?!)"  # which never matches
    clock = f"(?:(?P<clock>{_CLOCK})(?P<am_pm>{_AM_PM})?)?" if style.clock else ""
    with_underscores = r"\d{1,3}(?:_\d{3})+(?![\d.])|" if style.thousands else ""
    with_commas = r"\d{1,3}(?:,\d{3})+(?![\d.])"
    decimal = r"\d+(?:\.\d+)?(?:e-\d+)?"
    return re.compile(
        rf"(?P<noise>{noise})"
        rf"|(?P<date>{date}){clock}(?!\d)"
        rf"|(?P<digits>{with_underscores}{with_commas}|{decimal})(?P<unit>{_UNIT})?",
        re.ASCII,
    )


def _number(match: re.Match[str]) -> Number:
    if match["noise"]:
        return Number(*match.span(), 0, Label.NOISE)
    if match["date"]:
        return Number(*match.span(), _day(match["date"]) * ONE_DAY + _time(match), Label.DATE)
    digits = re.sub("[_,]", "", match["digits"])
    if match["unit"]:
        return Number(*match.span(), round(Decimal(digits) * _UNITS[match["unit"].lower()]))
    return Number(*match.span(), int(digits) if digits.isdigit() else float(digits))


def _day(date: str) -> int:
    """Return a date as YYYYMMDD."""
    if date.isdigit():
        return int(date)
    numbers = [int(digits) for digits in re.findall(r"\d+", date)]
    if month_name := re.search(_MONTH, date):
        month = 1 + [month[:3] for month in _MONTHS].index(month_name[0][:3].lower())
        year = max(numbers) if len(numbers) > 1 else 0
        day = min(numbers)
    else:
        year, month, day = numbers
    return year * 1_00_00 + month * 1_00 + day


def _time(match: re.Match[str]) -> int:
    """Return the time of day after a date as hhmmss, or 0 if there is none."""
    groups = match.groupdict()
    time = int(re.sub(r"\D", "", groups.get("clock") or "").ljust(len("hhmmss"), "0"))
    if am_pm := groups.get("am_pm"):
        return time % _NOON + (_NOON if "p" in am_pm.lower() else 0)
    return time


class _LabelWord(NamedTuple):
    """A word beside a number that may be its label."""

    # The index of its gap, and its offset there.
    location: tuple[int, int]
    label: Label
    # How strongly it suggests that the name has its labels on this side of its numbers.
    weight: int


# The weight of a word that touches its number, and of one with a separator between.
_WEIGHT_BY_DISTANCE = {0: 3, 1: 2}


def _labelled(text: str, numbers: list[Number], gaps: list[str]) -> tuple[Number, ...]:
    """Return the numbers, each with the label that a word beside it or its own value gives."""
    labelled = []
    for number, word, gap in zip(numbers, _label_words(numbers, gaps), gaps, strict=False):
        if word:
            number = replace(number, label=word.label)
        elif _looks_like_score(number, text):
            number = replace(number, label=Label.SCORE)
        elif gap[-1:].isalpha() and not gap.lower().endswith("model"):  # `model3` counts saves
            number = replace(number, in_word=number.label is Label.NONE)
        labelled.append(number)
    return tuple(labelled)


def _label_words(numbers: list[Number], gaps: list[str]) -> list[_LabelWord | None]:
    """Return the word that labels each number. No word labels two.

    A name has its labels mostly before its numbers (`epoch_9_acc_94`), or mostly after them
    (`9epoch_94acc`). That side goes first, and the other side fills in the rest.
    """
    before = [_nearest_label(n, gaps, index, after=False) for index, n in enumerate(numbers)]
    after = [_nearest_label(n, gaps, index + 1, after=True) for index, n in enumerate(numbers)]
    for index, word in enumerate(after):
        if not word or word.label is not Label.SCORE:
            continue
        # `3_loss.pt` holds step 3. `94acc.pt` holds a score, and so does `9_epoch_94_acc.pt`.
        touches_number = gaps[index + 1][0].isalpha()
        previous_has_label_after = (
            index > 0 and after[index - 1] is not None and not gaps[index - 1][-1:].isalpha()
        )
        if not (touches_number or previous_has_label_after):
            after[index] = None

    def total_weight(words: list[_LabelWord | None]) -> int:
        return sum(word.weight for word in words if word)

    if total_weight(before) >= total_weight(after):
        chosen, other_side = before, after
    else:
        chosen, other_side = after, before
    taken = {word.location for word in chosen if word}
    for index, word in enumerate(other_side):
        if word and not chosen[index] and word.location not in taken:
            chosen[index] = word
    return chosen


def _nearest_label(
    number: Number, gaps: list[str], gap_index: int, *, after: bool
) -> _LabelWord | None:
    """Return the nearest word in the gap before or after a number, if it can be its label."""
    gap = gaps[gap_index] if after else re.sub(r"(?<=[=_])-$", "", gaps[gap_index])  # a minus sign
    words = list(_WORD.finditer(gap))
    if number.label is not Label.NONE or not words:
        return None
    word = words[0] if after else words[-1]
    distance = word.start() if after else len(gap) - word.end()
    label = LABELS.get(word[0].lower())
    if label is None or distance not in _WEIGHT_BY_DISTANCE:
        return None
    if word[0].lower() in _LABELS_ONLY_ALONE and len(words) > 1:
        return None
    if after and label not in (Label.SCORE, *COUNTS_TRAINING):
        return None
    weight = _WEIGHT_BY_DISTANCE[distance]
    # Scores and settings are often fractions. An epoch seldom is, and the rest never are.
    if isinstance(number.value, float) and label not in (Label.SCORE, Label.VARIANT):
        if label not in COUNTS_TRAINING:
            return None
        weight = 0
    return _LabelWord((gap_index, word.start()), label, weight)


def _looks_like_score(number: Number, text: str) -> bool:
    """Whether a number without a label is a fraction, or follows a score's name like `top1`."""
    if isinstance(number.value, float):
        return number.value < _UNIX_TIME
    return bool(_SCORE_WITH_DIGIT.search(text[: number.start]))

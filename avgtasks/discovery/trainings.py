"""Deciding from their files which checkpoints come from one training.

The answer is each `Ref.training`. A search tries windows only within one training, and LoRA's
factors are averaged only within one. Checkpoints in a run's artifacts are that run's, and
`source.resumed` makes one training of all, as `select.per_run` does of each folder. Otherwise there
are two steps:

1. `trainings_by_name`: a lister takes `epoch_3` and `epoch_4` in one folder for one training's.
2. `with_shared_training`: if the names of the chosen leave it open, their files may still show it.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence

from avgtasks.discovery.names import BEST_OR_LAST, LABELS, are_indices, parse
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_inference import COUNTS_RUNS
from avgtasks.engine.lora.adapter import Adapter, counterparts, share_a_start
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.sections import words
from avgtasks.records import Ref, from_one_training
from avgtasks.settings.job import Settings

_SAVE = re.compile(r"(checkpoint|ckpt|step|epoch|iter(ation)?)\D?\d+", re.I)
_BEST_OR_LAST_WORDS = BEST_OR_LAST | {"model", "checkpoint", "ckpt"}
# A number after one of these counts trainings, not steps.
_RUN_WORDS = {word for word, label in LABELS.items() if label in COUNTS_RUNS} | {"v", "sweep"}


def trainings_by_name(series: Series) -> dict[Listed, str]:
    """Return the folder of each checkpoint whose name has a step or an epoch."""
    trainings: dict[Listed, str] = {}
    for folder, members in by_folder(series.listed).items():
        names = {each: each.uri.removeprefix(f"{folder}/").partition("/")[0] for each in members}
        best_or_last = [listed for listed in members if _is_best_or_last(names[listed])]
        # `sft_epoch1/final` is the end of one training, and no save of a longer one.
        saves = [
            each
            for each in members
            if _is_save(names[each]) and not _is_best_or_last(each.uri.rpartition("/")[2])
        ]
        # `a_epoch_1` and `b_epoch_2` are two trainings' saves, as are `epoch_1_a` and `epoch_1_b`.
        start_alike = len({_SAVE.split(names[listed])[0] for listed in saves}) == 1
        differ_in_step = len({listed.sort_key for listed in saves}) == len(saves)
        if start_alike and differ_in_step:
            trainings |= dict.fromkeys(saves + best_or_last, folder)
    return trainings


def with_shared_training(
    refs: Sequence[Ref], members: Sequence[Listed], settings: Settings
) -> list[Ref]:
    """Return the chosen checkpoints, with one training for all if their files show that."""
    is_decided = len(refs) < 2 or from_one_training(refs) or settings.rules.per_run
    if is_decided or not _show_one_training(refs, members, settings):
        return list(refs)
    training = folder_of(members[0]) or "."
    return [dataclasses.replace(ref, training=training) for ref in refs]


def _show_one_training(refs: Sequence[Ref], members: Sequence[Listed], settings: Settings) -> bool:
    """Whether the chosen checkpoints' steps, folder or adapters show a single training."""
    # With a base, adapters stand for whole models.
    if not settings.base and (adapters := _adapters([m.open() for m in members], settings)):
        # Averaging the factors of two trainings is wrong, so a number in a name is not enough.
        return all(map(_adapters_show_one_training, adapters))
    steps = {ref.step for ref in refs if ref.step is not None}
    if len(steps) < len(refs) or len(by_folder(members)) > 1:
        return False
    # Hydra calls a sweep's jobs `0/`, `1/` and so on.
    are_jobs = all(listed.label().isdigit() for listed in members) and are_indices(sorted(steps))
    return not are_jobs and _differ_only_in_step([listed.uri for listed in members])


def _adapters(checkpoints: Sequence[Checkpoint], settings: Settings) -> list[list[Adapter]]:
    """Return each adapter's counterparts in all the checkpoints. Empty if they hold none."""
    with parsing(checkpoints[-1].name):
        return list(counterparts(checkpoints, settings.options.section))


def _adapters_show_one_training(adapters: Sequence[Adapter]) -> bool:
    """Whether the files share kohya's session id, or differ only in step and started alike."""
    if all(adapter.is_peft_lora for adapter in adapters):
        return False  # PEFT starts every adapter from the trainer's seed, so values tell nothing
    sessions = {adapter.part.metadata.get("ss_session_id") for adapter in adapters}
    if len(sessions) == 1 and sessions.isdisjoint({None, "None"}):
        return True
    return _differ_only_in_step([adapter.name for adapter in adapters]) and share_a_start(adapters)


def _differ_only_in_step(paths: Sequence[str]) -> bool:
    """Whether paths differ only in numbers, and none of those counts runs."""
    # Text and numbers alternate, so the numbers are at the odd positions.
    pieces = [re.split(r"(\d+)", path) for path in paths]
    if len({tuple(own[::2]) for own in pieces}) > 1:
        return False
    varying = [at for at in range(1, len(pieces[0]), 2) if len({own[at] for own in pieces}) > 1]
    labels = [re.split(r"[\W_]", pieces[0][at - 1].rstrip("_-=. "))[-1] for at in varying]
    return not words(" ".join(labels)) & _RUN_WORDS


def folder_of(listed: Listed) -> str:
    """Return the folder that holds a checkpoint and the other saves of its training."""
    uri = listed.uri.rstrip("/")
    if listed.step_span and listed.node:  # known once the series is ordered
        levels_below_step = listed.node.path.rstrip("/").count("/", listed.step_span.end)
        if levels_below_step:  # as in `500/model.pt`
            return "/".join(uri.split("/")[: -levels_below_step - 1])
    folder, _, name = uri.rpartition("/")
    above, _, own = folder.rpartition("/")
    # As in `epoch_3/model.pt`, or Lightning's `epoch=3/epoch=3.ckpt`.
    is_inside_a_save = _SAVE.search(own) and (own == filenames.stem(name) or not _is_save(name))
    return above if is_inside_a_save else folder


def by_folder(members: Sequence[Listed]) -> dict[str, list[Listed]]:
    """Group checkpoints by `folder_of`."""
    groups = defaultdict(list)
    for listed in members:
        groups[folder_of(listed)].append(listed)
    return groups


def _is_save(name: str) -> bool:
    """Whether a name is like `epoch_3.pt` or `checkpoint-500`."""
    return bool(_SAVE.search(filenames.stem(name)))


def _is_best_or_last(name: str) -> bool:
    """Whether a name is like `last.ckpt` or `best_epoch_3.pt`."""
    parsed = parse(_SAVE.sub("", filenames.stem(name)))
    own_words = set(parsed.words)
    says_nothing_else = own_words <= _BEST_OR_LAST_WORDS and not parsed.numbers
    return bool(own_words & BEST_OR_LAST) and says_nothing_else

"""From the chosen inputs, a base and the weights as typed, to plans."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from avgtasks import storage
from avgtasks.discovery.exclusions import open_base
from avgtasks.discovery.series import Listed
from avgtasks.engine.merge import Statistics, plan_merge
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.local.given import Input, open_input
from avgtasks.records import Ref, Selection
from avgtasks.settings.merge import Merge
from avgtasks.settings.options import Options, Weighting

_SAVED_DURING_A_RUN = re.compile(r"(checkpoint|ckpt|step|epoch|iter)\D?\d+", re.I)


def base_of(given: Input | None, open_uri: storage.OpenUri) -> Checkpoint | None:
    """The base, from a path, a URI or a state dict."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike) and not os.fspath(given):
        raise InputError("The base is empty text. Give a path or a URI, or leave it out.")
    return open_input(given, "the base", lambda uri: open_base(uri, open_uri))


class Mixer:
    """Plans any selection of some inputs. `chosen` is oldest first, and `given` is as typed."""

    def __init__(
        self,
        chosen: Sequence[Listed],
        given: Sequence[Listed],
        base: Checkpoint | None,
        options: Options,
    ) -> None:
        self.options, self._chosen, self._given, self._base = options, chosen, given, base
        self._listed = {listed.uri: listed for listed in chosen}
        self._one_run, self._statistics = from_one_run(chosen), Statistics()

    def selection(self, weighting: Weighting, merge: Merge) -> Selection:
        """All the inputs, with their weights."""
        are_distinct = len({listed.label() for listed in self._chosen}) == len(self._chosen)
        weights = merge.shares(self._oldest_first(weighting), len(self._chosen))
        if not any(weights):
            raise InputError("Every chosen checkpoint has weight 0. Give one of them a weight.")
        refs = tuple(
            Ref(
                listed.uri,
                step=listed.step,
                weight=weight,
                label=listed.label() if are_distinct else listed.uri,
                stamp=_stamp(listed.open()),
            )
            for listed, weight in zip(self._chosen, weights, strict=True)
        )
        base = Ref(self._base.name, stamp=_stamp(self._base)) if self._base else None
        return Selection(refs, base=base, merge=merge)

    def with_layers_as_typed(self, selection: Selection) -> Selection:
        return dataclasses.replace(selection, merge=selection.merge.reordered(self._oldest_first))

    def open(self, ref: Ref) -> Checkpoint:
        return self._listed[ref.uri].open()

    def plan(self, selection: Selection) -> Plan:
        refs = selection.checkpoints
        return plan_merge(
            [self.open(ref) for ref in refs],
            [ref.weight for ref in refs],
            self.options,
            self._one_run,
            selection.merge,
            self._base,
            self._statistics,
        )

    def _oldest_first(self, weighting: Weighting) -> Weighting:
        """The weighting for the chosen inputs.

        A scheme follows the steps. Numbers follow the order as typed, and there may be one for each
        input that was found, or for each that was chosen.
        """
        if isinstance(weighting, str):
            return weighting
        weighted = self._given
        if len(weighting) != len(weighted):
            weighted = [listed for listed in weighted if listed in self._chosen]
        if len(weighting) != len(weighted):
            return weighting  # whatever uses them names both counts
        share_of = dict(zip(weighted, weighting, strict=True))
        return tuple(share_of[listed] for listed in self._chosen)

    def is_typed_oldest_first(self) -> bool:
        return list(self._chosen) == [each for each in self._given if each in self._chosen]

    def names_are_out_of_order(self) -> bool:
        """Whether the files from a folder or a glob sort one way by name, and another by age."""
        found = dict.fromkeys(listed for listed in self._chosen if not listed.named)
        return list(found) != [listed for listed in self._given if listed in found]


def _stamp(checkpoint: Checkpoint) -> str | None:
    return checkpoint.stamp if checkpoint.sources else None  # a state dict has no files


def from_one_run(chosen: Sequence[Listed]) -> bool:
    """Whether the inputs look like one run's: in one folder, and named alike but for a step."""
    paths = [Path(listed.uri) for listed in chosen]
    steps = [_SAVED_DURING_A_RUN.search(path.name) for path in paths]
    starts = {step.string[: step.start()] for step in steps if step}
    in_one_folder = len({path.resolve().parent for path in paths}) == 1
    return in_one_folder and all(steps) and len(starts) == 1

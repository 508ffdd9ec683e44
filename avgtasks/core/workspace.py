"""A job's open checkpoints, and the plans that are made of them."""

import functools
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress

from avgtasks import storage
from avgtasks.core.whole_models import WholeModels
from avgtasks.discovery.choosing import weighted
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.engine import config_diff
from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.merge import plan_merge
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Plan
from avgtasks.engine.review import has_unmatched, idle_base, review
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.records import Ref, Selection, from_one_training
from avgtasks.settings.job import Settings
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import Options
from avgtasks.storage.source import Folder


class Workspace(OpenCheckpoints):
    """The open checkpoints that `select`, `search` and `write` share.

    It turns the records of a selection into tensors and plans.
    """

    def __init__(
        self,
        open_uri: storage.OpenUri,
        discard: Callable[[str], None] | None = None,
        *,
        for_folders: bool = True,
    ) -> None:
        super().__init__(open_uri, discard)
        self.whole_models = WholeModels(open_uri, for_folders=for_folders)

    def plan(self, selection: Selection, options: Options) -> Plan:
        """Check a selection's checkpoints, and plan their merge by their weights."""
        refs = selection.checkpoints
        checkpoints, base = self.all_chosen(refs), self._base_of(selection)
        inputs = self.whole_models.of(checkpoints, base, options)
        plan = plan_merge(
            inputs.models,
            [ref.weight for ref in refs],
            inputs.options,
            are_saves_of_one_run(refs, checkpoints),
            selection.merge,
            inputs.base,
            self.whole_models.statistics,
        )
        plan.notices += inputs.notices
        plan.base_is_idle &= inputs.models == checkpoints
        return plan

    def weights(self, selection: Selection, section: str | None) -> list[dict[str, Weight]]:
        """Return what a digest covers, for each of the checkpoints and then for the base."""
        found = [weights_of(each, section) for each in self.all_chosen(selection.checkpoints)]
        if selection.base:
            found.append(base_weights(self.chosen(selection.base), section))
        return found

    def model(self, selection: Selection, ref: Ref, options: Options) -> Checkpoint:
        """Return a chosen checkpoint as a whole model, such as the base with its adapter."""
        inputs = self.all_chosen((*selection.checkpoints, ref) if selection.base else (ref,))
        return self.whole_models.of(inputs, self._base_of(selection), options).models[-1]

    def template(self, selection: Selection, options: Options) -> Checkpoint:
        """Return the checkpoint that gives the result its layout, config and tokenizer."""
        return self.model(selection, selection.checkpoints[-1], options)

    def _base_of(self, selection: Selection) -> Checkpoint | None:
        return self.chosen(selection.base) if selection.base else None

    def clear(self) -> None:
        super().clear()
        self.whole_models.close()


def are_saves_of_one_run(refs: Sequence[Ref], checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether inputs are different steps of one training. State dicts are given as such."""
    if not any(checkpoint.sources for checkpoint in checkpoints):
        return True
    # The likes of `last.ckpt` have their step only in their header.
    steps = {
        tuple(checkpoint.counters.items()) if ref.step is None else (ref.step,)
        for ref, checkpoint in zip(refs, checkpoints, strict=True)
    }
    return from_one_training(refs) and len(steps - {()}) == len(refs)


def first_plan(workspace: Workspace, selection: Selection, settings: Settings) -> Plan:
    """Plan the result, or a mean of all the checkpoints if an evaluator has yet to choose.

    That mean shows faults in the checkpoints before any is scored. The merge's own settings are
    then checked on as many checkpoints as will be kept.
    """
    if not settings.uses_evaluator:
        return workspace.plan(selection, settings.options)
    plan, merge = workspace.plan(selection.as_plain_mean(), settings.options), selection.merge
    if not merge.is_plain:
        asked_for = None if settings.searches else settings.rules.best or settings.rules.last
        most_possible = int(min(len(selection.checkpoints), METHODS[merge.method].most_inputs))
        count = asked_for or most_possible
        newest = weighted(selection.checkpoints[-count:], "uniform", merge)
        notices = workspace.plan(selection.with_checkpoints(newest), settings.options).notices
        plan.notices = list(dict.fromkeys(plan.notices + notices))
    return plan


def plan_notices(workspace: Workspace, plan: Plan, settings: Settings) -> list[str]:
    """Return what a user should know of a plan's inputs. This reads a small sample of them.

    Raise if they give their tokens or classes different ids.
    """
    _check_files_beside(workspace, plan)
    notices = [*plan.notices, *review(plan)]
    if not settings.uses_evaluator:  # the merge is not final until the evaluator has chosen
        notices += idle_base(plan)
    return notices


def _check_files_beside(workspace: Workspace, plan: Plan) -> None:
    """Raise if lone weight files lie beside tokenizers or labels that give a row other ids."""
    files = [each for each in plan.checkpoints if [s.name for s in each.sources] == [each.name]]
    # A web server lists no folders.
    files = [file for file in files if storage.scheme_of(file.name) not in ("http", "https")]
    folders = []
    uris = dict.fromkeys(posixpath.dirname(file.name) or "." for file in files)
    for uri in uris if len(uris) > 1 else ():
        with suppress(InputError, OSError):  # a store may let a file be read, and not be listed
            if isinstance(folder := workspace.open_uri(uri), Folder):
                beside = {name: functools.partial(folder.file, name) for name in folder.files}
                folders.append(Checkpoint(uri, "folder", {}, [], sidecars=beside))
    if len(folders) > 1:
        config_diff.differences(folders, some_are_unmatched=has_unmatched(plan))

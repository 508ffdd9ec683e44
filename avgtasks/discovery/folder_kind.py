"""Deciding whether a folder is one checkpoint in several parts, or holds a series of them.

Names decide where they can. `model_1` and `model_2` may be two parts or two epochs, so there the
tensors' shapes and the folder's own name decide. If they do not either, that is an `Ambiguity`.
"""

import enum
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from avgtasks.discovery.ambiguity import Ambiguity, AmbiguityKind, formats_to_offer
from avgtasks.discovery.file_tree import Node
from avgtasks.discovery.names import BEST_OR_LAST, COUNTS_TRAINING, Label, Name, are_indices, parse
from avgtasks.discovery.step_format import StepSpan, format_for
from avgtasks.discovery.step_inference import COUNTS_RUNS
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError
from avgtasks.formats import filenames, opening

# The words in the names of a series' members. A part's name says more, as `expert_0` does.
_GENERIC_WORDS = frozenset("model net network weights state dict params e".split())
# Accelerate writes this beside the models of each checkpoint, and its other state as `custom_*`.
_ACCELERATE_FILE = "random_states_0.pkl"
_ACCELERATE_STATE_PREFIX = "custom_"
_FOLDER_OF_SAVES = re.compile(r"(checkpoint|ckpt|snapshot)s?")
_SHARD_NUMBER = re.compile(r"0\d+-of-\d")
# At most this many files are opened to see whether they are one network.
_MOST_COMPARED = 4

# The name and the shape of each tensor.
_Tensors = set[tuple[str, tuple[int, ...]]]


class _SeriesSign(enum.IntEnum):
    """How strongly the names in a folder suggest a series, from the weakest to the strongest."""

    NOTHING = 0
    # `model_1` and `model_2`
    INDICES = 1
    # `best` and `last`, or `seed_0` and `seed_1`
    WHOLE_MODELS = 2
    # `model_500` and `model_1000`
    NUMBERS = 3
    # `step_500`, or a date
    STEPS = 4


def saves_beside_model(node: Node) -> set[str]:
    """Return the entries of a model folder that are its training's saves, as in a Trainer's."""
    folder = node.folder
    assert folder
    if opening.MLMODEL in folder.entries:
        return set()
    subfolders = {name for name in folder.folders if _is_numbered_save(name)}
    files = {name for name in opening.weight_files(folder) if _is_numbered_save(name)}
    # DeepSpeed keeps its state of this very checkpoint in one folder, `global_stepN`.
    if len(subfolders) == 1 and min(subfolders).startswith("global_step"):
        subfolders = set()
    is_top_of_run = not node.path
    for name in folder.folders:
        # Anything may be in a run's top folder. Elsewhere, only a likely name is worth a listing.
        is_worth_listing = is_top_of_run or _FOLDER_OF_SAVES.fullmatch(name)
        if is_worth_listing and any(map(_is_numbered_save, folder.folder(name).entries)):
            subfolders.add(name)
    if not subfolders and len(files) < 2:
        return set()
    return subfolders | files


def _is_numbered_save(name: str) -> bool:
    """Whether a name in a model folder is that of a checkpoint, and not of a part."""
    if name.startswith((".", _ACCELERATE_STATE_PREFIX)) or filenames.is_training_state(name):
        return False
    is_numbered = bool(parse(name).last(*COUNTS_TRAINING, Label.CHECKPOINT))
    return is_numbered and not filenames.is_plain_data(name)


class FolderClassifier:
    """A classifier of folders, which keeps a list of those that it cannot decide."""

    def __init__(self) -> None:
        self.ambiguities: list[Ambiguity] = []
        self._signs: dict[Node, _SeriesSign] = {}

    def checkpoints_among(self, siblings: Sequence[Node]) -> set[Node]:
        """Return the folders among some siblings that are one checkpoint each."""
        folders = [node for node in siblings if node.folder]
        shape = {node: parse(node.name).shape for node in folders}
        contents = {node: _weight_paths(node) for node in folders}
        shape_counts, content_counts = Counter(shape.values()), Counter(contents.values())
        plain_folders = [node for node in folders if not node.describes_itself]

        # Deciding may open files, so it is done once for all folders that are alike.
        verdicts: dict[tuple[str, frozenset[str]], bool] = {}
        for node in plain_folders:
            if (shape[node], contents[node]) not in verdicts:
                verdicts[shape[node], contents[node]] = self._is_one_checkpoint(
                    node,
                    contents_repeat=content_counts[contents[node]] > 1,
                    name_repeats=shape_counts[shape[node]] > 1,
                )
        in_parts = [node for node in plain_folders if verdicts[shape[node], contents[node]]]

        # `best/` has the contents of the others, and a folder that is half written has their name.
        known_contents = {contents[node] for node in in_parts}
        known_shapes = {shape[node] for node in in_parts}

        def is_checkpoint(node: Node) -> bool:
            if node.describes_itself:
                return not saves_beside_model(node)
            if contents[node] in known_contents:
                return True
            return shape[node] in known_shapes and self._sign_below(node) < _SeriesSign.NUMBERS

        return set(filter(is_checkpoint, folders))

    def _is_one_checkpoint(self, node: Node, *, contents_repeat: bool, name_repeats: bool) -> bool:
        """Whether the weights in a folder are the parts of one checkpoint.

        `contents_repeat` says that a sibling has weights at the same paths, and `name_repeats`
        that a sibling's name differs only in numbers.
        """
        sign, name = self._sign_below(node), parse(node.name)
        if len(_weight_paths(node)) < 2 or sign is _SeriesSign.STEPS:
            return False
        assert node.folder
        child_names = [child.name for child in node.children]
        if _ACCELERATE_FILE in node.folder.entries or filenames.rank_siblings(child_names):
            return True
        if sign is _SeriesSign.NUMBERS:
            return self._numbers_are_sizes(node, name, contents_repeat)
        # `epoch_3/` beside `epoch_4/`
        if name_repeats and name.last(*COUNTS_TRAINING):
            return True
        # `best.pt` and `last.pt`
        if sign is _SeriesSign.WHOLE_MODELS:
            return False
        if sign is _SeriesSign.INDICES:
            return self._indexed_files_are_parts(node, name, name_repeats)
        # `layer_01.pt` and `layer_02.pt`
        if all(parse(child).last(Label.PART) for child in child_names):
            return True
        # `500/` and `1000/`, or `a/` and `b/`, each with `encoder.pt` and `decoder.pt`
        name_may_have_step = any(number.label not in COUNTS_RUNS for number in name.numbers)
        holds_weight_files = any(child.folder is None for child in node.children)
        if contents_repeat and (name_may_have_step or holds_weight_files):
            return True
        # `500/` alone, where `encoder.pt` and `decoder.pt` differ in their shapes
        if (contents_repeat or name.numbers) and _are_different_networks(node.children):
            return True
        if name.is_only_a_step:
            self._note_ambiguity(node, [])
        return False

    def _numbers_are_sizes(self, node: Node, name: Name, contents_repeat: bool) -> bool:
        """Whether a checkpoint's folder has parts such as `head_512` and `head_1024`."""
        family = next(_numbered_families(node.children), [])
        if not (family and name.last(*COUNTS_TRAINING, Label.CHECKPOINT)):
            return False
        if _are_different_networks(family[-2:]):
            return True
        if contents_repeat:
            self._note_ambiguity(node, family)
        return False

    def _indexed_files_are_parts(self, node: Node, name: Name, name_repeats: bool) -> bool:
        """Whether the likes of `model_1` and `model_2` in a folder are parts, and not epochs."""
        if name.is_only_a_step:
            return True
        family = next(filter(_are_indexed, _numbered_families(node.children)), None)
        if not family:
            return False
        if _are_different_networks(family[-2:]):
            return True
        has_step_like_number = any(n.label not in (*COUNTS_RUNS, Label.SCORE) for n in name.numbers)
        is_called_checkpoint = bool(name.last(Label.CHECKPOINT)) or "ckpt" in name.words
        # A series has no member without a number, so `model` and `model_1` are two models.
        first_has_no_number = not parse(family[0].name).numbers
        if is_called_checkpoint and has_step_like_number and first_has_no_number:
            return True
        # Nor do the members of a series have names like `qf1` and `expert_0`.
        are_named_as_parts = not set(parse(family[-1].name).words) <= _GENERIC_WORDS
        if is_called_checkpoint and name_repeats and are_named_as_parts:
            return True
        if has_step_like_number and (name_repeats or is_called_checkpoint):
            self._note_ambiguity(node, family)
        return False

    def _sign_below(self, node: Node) -> _SeriesSign:
        """Return the strongest sign of a series in the names at any depth below a folder."""
        if node not in self._signs:
            signs = [_sign_in(node.children, parse(node.name))]
            for child in node.children:
                if child.describes_itself and saves_beside_model(child):
                    signs.append(_SeriesSign.STEPS)
                elif child.folder and not child.describes_itself:
                    signs.append(self._sign_below(child))
            self._signs[node] = max(signs)
        return self._signs[node]

    def _note_ambiguity(self, node: Node, family: list[Node]) -> None:
        # Its siblings hold the same steps, so a format for its content must name this folder.
        inner_format = _format_of(family)
        formats = [_format_of([node]), inner_format and f"{node.name}/{inner_format}"]
        names = " and ".join(child.name for child in (family or node.children)[:2])
        problem = (
            f"{node.uri} may be one checkpoint, or hold several: {names} have the same shapes."
        )
        self.ambiguities.append(Ambiguity(AmbiguityKind.LEVEL, problem, formats_to_offer(formats)))


def _weight_paths(node: Node) -> frozenset[str]:
    """Return the paths of the weights in a folder, from that folder."""
    return frozenset(leaf.path.removeprefix(node.path) for leaf in node.leaves())


def _sign_in(children: Sequence[Node], folder_name: Name) -> _SeriesSign:
    """Return the strongest sign of a series in the names of a folder's own entries."""
    folder_numbers = {number.value for number in folder_name.numbers}
    sign = _SeriesSign.NOTHING
    for child in children:
        name = parse(child.name)
        step = name.last(*COUNTS_TRAINING, Label.CHECKPOINT, Label.DATE)
        has_own_step = step is not None and step.value not in folder_numbers
        if has_own_step and not child.name.startswith(_ACCELERATE_STATE_PREFIX):
            return _SeriesSign.STEPS
        if BEST_OR_LAST.intersection(name.words) or name.last(*COUNTS_RUNS):
            sign = _SeriesSign.WHOLE_MODELS
    for family in _numbered_families(children):
        if not _are_indexed(family):
            return _SeriesSign.NUMBERS
        sign = max(sign, _SeriesSign.INDICES)
    # `best_encoder.pt` and `best_decoder.pt` are parts, unlike `best.pt` and `last.pt`.
    word_sets = {BEST_OR_LAST.intersection(parse(child.name).words) for child in children}
    all_have_the_same_word = len(word_sets) == 1 and any(word_sets)
    if sign is _SeriesSign.WHOLE_MODELS and all_have_the_same_word:
        return _SeriesSign.NOTHING
    return sign


def _numbered_families(children: Sequence[Node]) -> Iterator[list[Node]]:
    """Yield each sorted group of entries that differ only in numbers. `rank_0` is in none."""
    families = defaultdict(list)
    for child in children:
        name = parse(child.name)
        if not name.last(Label.PART) and not _SHARD_NUMBER.search(name.text):
            families[tuple(name.words)].append(child)
    for family in families.values():
        if len({parse(child.name).text for child in family}) > 1:
            yield sorted(family, key=_numbers_in)


def _numbers_in(node: Node) -> list[float]:
    return [number.value for number in parse(node.name).numbers]


def _are_indexed(family: Sequence[Node]) -> bool:
    """Whether a family's numbers count up from 0 or 1, as those of parts do."""
    rows = [_numbers_in(child) for child in family]
    if len(rows[0]) < len(rows[-1]):
        # The first has no index: `text_encoder` is followed by `_1` or by `_2`.
        later = [row[-1] for row in rows[1:] if row]
        return are_indices([0, *later]) or are_indices([1, *later])
    varying = [column for column in zip(*rows, strict=False) if len(set(column)) > 1]
    return all(map(are_indices, varying))


def _are_different_networks(nodes: Sequence[Node]) -> bool:
    """Whether some files or folders hold different networks, rather than states of one."""
    networks = []
    for node in nodes[:_MOST_COMPARED]:
        try:
            checkpoint = opening.open_checkpoint(next(node.leaves()).locate())
            tensors = tensors_in(weights_of(checkpoint, None))
        except InputError:  # it is reported if the checkpoint is chosen
            continue
        networks.append({(name, tensor.shape) for name, tensor in tensors.items()})
    return any(_differ(networks[0], other) for other in networks[1:])


def _differ(one: _Tensors, other: _Tensors) -> bool:
    """Whether two sets of tensors are different networks.

    A checkpoint may gain a head or an EMA copy, which can also rename its other weights. So two
    that have most of their shapes in common differ only if they have equally many tensors, and no
    name with the same shape.
    """
    if one == other:
        return False
    one_shapes = Counter(shape for _, shape in one)
    other_shapes = Counter(shape for _, shape in other)
    common_count = (one_shapes & other_shapes).total()
    if common_count <= min(len(one), len(other)) / 2:
        return True
    return len(one) == len(other) and one.isdisjoint(other)


def _format_of(nodes: Sequence[Node]) -> str | None:
    """Return a format that takes the last number in these names for the step."""
    spans = []
    for node in nodes:
        if numbers := parse(node.name).numbers:
            offset = len(node.path) - len(node.name)
            spans.append(StepSpan(node.path, offset + numbers[-1].start, offset + numbers[-1].end))
    return format_for(spans, []) if spans else None

"""Whether a folder is one checkpoint in parts, or holds a series of them.

Names decide where they can. `model_1` and `model_2` may be two parts or two epochs, so there the
tensors' shapes and the folder's own name are asked; if they do not tell either, that is a doubt.
"""

import enum
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from avgtasks.discovery.ambiguity import About, Ambiguity, offers
from avgtasks.discovery.names import COUNTS_TRAINING, MOMENTS, Label, Name, are_indices, parse
from avgtasks.discovery.step_format import Spot, format_for
from avgtasks.discovery.walking import Node
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError
from avgtasks.formats import filenames, opening

_TRAININGS = (Label.RUN, Label.VARIANT)
_MODELS = frozenset("model net network weights state dict params e".split())
# Accelerate writes this beside the models of each checkpoint.
_ACCELERATE = "random_states_0.pkl"


class _Inside(enum.IntEnum):
    """What the names in a folder say, from the weakest sign of a series to the strongest."""

    NOTHING = 0
    # `model_1` and `model_2`
    INDICES = 1
    # `best` and `last`, or `seed_0` and `seed_1`
    WHOLE_MODELS = 2
    # `model_500` and `model_1000`
    NUMBERS = 3
    # `step_500`, or a date
    SERIES = 4


def saves_beside_model(node: Node) -> set[str]:
    """The entries of a model's folder that are checkpoints of its training, as in a Trainer's."""
    folder = node.folder
    assert folder
    if opening.MLMODEL in folder.entries:
        return set()
    subfolders = {name for name in folder.folders if _is_numbered_save(name)}
    files = {name for name in opening.weight_files(folder) if _is_numbered_save(name)}
    # DeepSpeed keeps its state of this very checkpoint in one folder, `global_stepN`.
    if len(subfolders) == 1 and min(subfolders).startswith("global_step"):
        subfolders = set()
    for name in folder.folders:
        # Anything may be in a run's top folder; elsewhere, a listing is worth it only by name.
        likely = not node.path or re.fullmatch(r"(checkpoint|ckpt|snapshot)s?", name)
        if likely and any(map(_is_numbered_save, folder.folder(name).entries)):
            subfolders.add(name)
    return subfolders | files if subfolders or len(files) > 1 else set()


def _is_numbered_save(name: str) -> bool:
    """Whether a name in a model's folder is that of a checkpoint, and not of a part."""
    if name.startswith((".", "custom_")) or filenames.is_training_state(name):
        return False
    is_numbered = bool(parse(name).last(*COUNTS_TRAINING, Label.CHECKPOINT))
    return is_numbered and not filenames.is_plain_data(name)


class Levels:
    """Picks the folders that are checkpoints, and notes the `doubts` about others."""

    def __init__(self) -> None:
        self.doubts: list[Ambiguity] = []
        self._inside: dict[Node, _Inside] = {}

    def checkpoints_among(self, siblings: Sequence[Node]) -> set[Node]:
        """Those of some folders that are one checkpoint each."""
        folders = [node for node in siblings if node.folder]
        structure = {node: _structure(node) for node in folders}
        repeats = Counter(structure.values())
        families = Counter(parse(node.name).shape for node in folders)
        verdicts: dict[object, bool] = {}
        whole = set()
        for node in folders:
            shape = parse(node.name).shape
            if node.describes_itself:
                is_whole = not saves_beside_model(node)
            elif (kind := (shape, structure[node])) in verdicts:
                is_whole = verdicts[kind]
            else:
                repeated = repeats[structure[node]] > 1
                is_whole = verdicts[kind] = self._is_one(node, repeated, families[shape] > 1)
            if is_whole:
                whole.add(node)
        # `best/` has the structure of the others; and a folder that is half written, their name.
        in_parts = [node for node in whole if not node.describes_itself]
        shapes = {parse(node.name).shape for node in in_parts}
        structures = {structure[node] for node in in_parts}
        for node in folders:
            like_them = parse(node.name).shape in shapes and self._says(node) < _Inside.NUMBERS
            if not node.describes_itself and (like_them or structure[node] in structures):
                whole.add(node)
        return whole

    def _is_one(self, node: Node, repeated: bool, in_family: bool) -> bool:
        inside, name = self._says(node), parse(node.name)
        if len(_structure(node)) < 2 or inside is _Inside.SERIES:
            return False
        assert node.folder
        children = [child.name for child in node.children]
        if _ACCELERATE in node.folder.entries or filenames.rank_siblings(children):
            return True
        if inside is _Inside.NUMBERS:
            family = next(_numbered_families(node.children), [])
            if not (family and name.last(*COUNTS_TRAINING, Label.CHECKPOINT)):
                return False
            is_one = _differ(family[-2:])  # as `head_512` and `head_1024` do
            if repeated and not is_one:
                self._doubt(node, family)
            return is_one
        counts_steps = bool(name.last(*COUNTS_TRAINING))
        if in_family and counts_steps:
            return True
        if inside is _Inside.WHOLE_MODELS:
            return False
        if inside is _Inside.INDICES:
            return self._has_numbered_parts(node, name, in_family)
        if all(parse(child).last(Label.PART) for child in children):
            return True
        may_be_saved = any(number.label not in _TRAININGS for number in name.numbers)
        if repeated and (may_be_saved or any(child.folder is None for child in node.children)):
            return True
        if (repeated or name.numbers) and _differ(node.children):
            return True
        if name.is_only_a_step:
            self._doubt(node, [])
        return False

    def _has_numbered_parts(self, node: Node, name: Name, in_family: bool) -> bool:
        indexed = next(_indexed(node.children), [])
        if name.is_only_a_step or (indexed and _differ(indexed[-2:])):
            return True
        counts = [n for n in name.numbers if n.label not in (*_TRAININGS, Label.SCORE)]
        is_saved = bool(name.last(Label.CHECKPOINT)) or "ckpt" in name.words
        # A series has no member without a number: `model`, `model_1` are two models.
        if is_saved and counts and indexed and not parse(indexed[0].name).numbers:
            return True
        # Nor do the members of a series have names like `qf1` and `expert_0`.
        if is_saved and in_family and indexed and not set(parse(indexed[-1].name).words) <= _MODELS:
            return True
        if counts and indexed and (in_family or is_saved):
            self._doubt(node, indexed)
        return False

    def _says(self, node: Node) -> _Inside:
        """The strongest sign of a series in the names below a folder."""
        if node not in self._inside:
            signs = [_sign_in(node.children, parse(node.name))]
            for child in node.children:
                if child.describes_itself and saves_beside_model(child):
                    signs.append(_Inside.SERIES)
                elif child.folder and not child.describes_itself:
                    signs.append(self._says(child))
            self._inside[node] = max(signs)
        return self._inside[node]

    def _doubt(self, node: Node, indexed: list[Node]) -> None:
        # Its siblings hold the same steps, so a format for its content names this folder.
        inner = _format_of(indexed)
        formats = [_format_of([node]), inner and f"{node.name}/{inner}"]
        names = " and ".join(child.name for child in (indexed or node.children)[:2])
        problem = (
            f"{node.uri} may be one checkpoint, or hold several: {names} have the same shapes."
        )
        self.doubts.append(Ambiguity(About.LEVEL, problem, offers(formats)))


def _structure(node: Node) -> frozenset[str]:
    """The paths of the weights in a folder."""
    return frozenset(leaf.path.removeprefix(node.path) for leaf in node.leaves())


def _sign_in(children: Sequence[Node], own: Name) -> _Inside:
    own_numbers = {number.value for number in own.numbers}
    sign = _Inside.NOTHING
    for child in children:
        name = parse(child.name)
        number = name.last(*COUNTS_TRAINING, Label.CHECKPOINT, Label.DATE)
        if number and number.value not in own_numbers and not child.name.startswith("custom_"):
            return _Inside.SERIES
        if MOMENTS.intersection(name.words) or name.last(*_TRAININGS):
            sign = _Inside.WHOLE_MODELS
    for family in _numbered_families(children):
        if not _count_from_one(family):
            return _Inside.NUMBERS
        sign = max(sign, _Inside.INDICES)
    # `best/encoder.pt` is a part, and so is `best_encoder.pt` beside `best_decoder.pt`.
    moments = {frozenset(MOMENTS.intersection(parse(child.name).words)) for child in children}
    if sign is _Inside.WHOLE_MODELS and len(moments) == 1 and any(moments):
        return _Inside.NOTHING
    return sign


def _numbered_families(children: Sequence[Node]) -> Iterator[list[Node]]:
    """The entries whose names differ only in numbers, less those that are labelled as parts."""
    families = defaultdict(list)
    for child in children:
        name = parse(child.name)
        if not name.last(Label.PART) and not re.search(r"0\d+-of-\d", name.text):
            families[tuple(name.words)].append(child)
    for family in families.values():
        if len({parse(child.name).text for child in family}) > 1:
            yield sorted(family, key=lambda child: [n.value for n in parse(child.name).numbers])


def _count_from_one(family: Sequence[Node]) -> bool:
    """Whether the numbers could be those of parts. `text_encoder` is followed by 1 or by 2."""
    rows = [[number.value for number in parse(child.name).numbers] for child in family]
    if len(rows[0]) < len(rows[-1]):
        return any(are_indices([first, *(row[-1] for row in rows[1:] if row)]) for first in (0, 1))
    columns = [column for column in zip(*rows, strict=False) if len(set(column)) > 1]
    return all(map(are_indices, columns))


def _indexed(children: Sequence[Node]) -> Iterator[list[Node]]:
    return (family for family in _numbered_families(children) if _count_from_one(family))


def _differ(nodes: Sequence[Node]) -> bool:
    """Whether some files or folders are different networks, rather than states of one."""
    layouts = []
    for node in nodes[:4]:
        try:
            checkpoint = opening.open_checkpoint(next(node.leaves()).locate())
            tensors = tensors_in(weights_of(checkpoint, None))
        except InputError:  # reported if the checkpoint is chosen
            continue
        layouts.append({(name, tensor.shape) for name, tensor in tensors.items()})
    return any(_are_unlike(layouts[0], other) for other in layouts[1:])


def _are_unlike(
    one: set[tuple[str, tuple[int, ...]]], other: set[tuple[str, tuple[int, ...]]]
) -> bool:
    """A checkpoint may gain a head or an EMA copy, which also renames its other weights."""
    fewer, more = sorted(
        (Counter(shape for _, shape in each) for each in (one, other)), key=Counter.total
    )
    if one == other or 2 * (fewer & more).total() <= fewer.total():
        return one != other
    return fewer.total() == more.total() and not one & other


def _format_of(nodes: Sequence[Node]) -> str | None:
    """A format that takes the last number in these names for the step."""
    spots = []
    for node in nodes:
        if numbers := parse(node.name).numbers:
            offset = len(node.path) - len(node.name)
            spots.append(Spot(node.path, offset + numbers[-1].start, offset + numbers[-1].end))
    return format_for(spots, []) if spots else None

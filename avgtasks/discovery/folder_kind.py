"""Deciding whether a folder is one checkpoint in several parts, or holds checkpoints.

Folders are compared with their siblings, from the outside in. Siblings that have weights at the
same inner paths are checkpoints, unless the names inside them number saves too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from avgtasks.discovery.file_tree import Node
from avgtasks.discovery.names import (
    COUNTS_RUNS,
    COUNTS_TRAINING,
    MAY_COUNT_SAVES,
    Label,
    are_indices,
    parse,
)
from avgtasks.discovery.series import AmbiguousError
from avgtasks.discovery.step_format import StepSpan, format_for
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.errors import InputError
from avgtasks.formats import filenames, opening

# Accelerate writes this beside the models of each checkpoint, and its other state as `custom_*`.
_ACCELERATE_FILE = "random_states_0.pkl"
_ACCELERATE_STATE_PREFIX = "custom_"
_FOLDER_OF_SAVES = re.compile(r"(checkpoint|ckpt|snapshot)s?")
# At most this many files are opened to see whether they are one network.
_MOST_COMPARED = 4

# The name and the shape of each tensor.
_Tensors = set[tuple[str, tuple[int, ...]]]


def saves_beside_model(node: Node) -> set[str]:
    """Return the entries of a model folder that are its training's saves, as in a Trainer's."""
    folder = node.folder
    assert folder
    if opening.MLMODEL in folder.entries or parse(node.name).is_only_a_step:
        return set()
    subfolders = {name for name in folder.folders if _is_numbered_save(name)}
    # DeepSpeed keeps its state of this very checkpoint in one folder, `global_stepN`.
    if len(subfolders) == 1 and min(subfolders).startswith("global_step"):
        subfolders = set()
    is_top_of_run = not node.path
    for name in folder.folders:
        # Anything may be in a run's top folder. Elsewhere, only a likely name is worth a listing.
        is_worth_listing = is_top_of_run or _FOLDER_OF_SAVES.fullmatch(name)
        if is_worth_listing and any(map(_is_numbered_save, folder.folder(name).entries)):
            subfolders.add(name)
    files = {name for name in opening.weight_files(folder) if _is_numbered_save(name)}
    files_are_a_series = len({parse(name).own_words for name in files}) < len(files)
    return subfolders | files if subfolders or files_are_a_series else set()


def _is_numbered_save(name: str) -> bool:
    """Whether a name in a folder is that of a checkpoint, and not of a part."""
    if name.startswith((".", _ACCELERATE_STATE_PREFIX)) or filenames.is_training_state(name):
        return False
    return parse(name).has_step and not filenames.is_plain_data(name)


def checkpoints_among(
    siblings: Sequence[Node], named: Collection[Node], ambiguities: list[AmbiguousError]
) -> set[Node]:
    """Return the folders among some siblings that are one checkpoint each.

    `named` were given as one of several inputs. What cannot be decided is added to `ambiguities`.
    """
    folders = [node for node in siblings if node.folder]
    shape = {node: parse(node.name).shape for node in folders}
    inner = {node: _inner_paths(node) for node in folders}
    shape_counts, inner_counts = Counter(shape.values()), Counter(inner.values())
    path_counts = Counter((shape[node], path) for node in folders for path in inner[node])

    def is_one(node: Node) -> bool:
        if node.describes_itself:
            return not saves_beside_model(node)
        shared = {path for path in inner[node] if path_counts[shape[node], path] > 1}
        has_twin = bool(shared) or inner_counts[inner[node]] > 1
        if len(inner[node]) < 2 or (shape_counts[shape[node]] > 1 and not has_twin):
            return False
        return _is_in_parts(node, shared, has_twin or node in named, ambiguities)

    # Deciding may open files, so it is done once for all plain folders that are alike.
    verdicts: dict[object, bool] = {}
    checkpoints = set()
    for node in folders:
        kind = node if node.describes_itself else (shape[node], inner[node])
        if kind not in verdicts:
            verdicts[kind] = is_one(node)
        if verdicts[kind]:
            checkpoints.add(node)

    # `best/` has the others' inner paths. One that is half written, or that lacks their exported
    # copy, has their name and a single file of weights.
    known_shapes, known_paths = ({of[node] for node in checkpoints} for of in (shape, inner))
    for node in folders:
        is_lone_part = len(inner[node]) == 1 and not _holds_a_save(node, ())
        is_like_them = inner[node] in known_paths or (is_lone_part and shape[node] in known_shapes)
        if is_like_them and not node.describes_itself:
            checkpoints.add(node)
    return checkpoints


def _is_in_parts(
    node: Node, shared: set[str], is_one_of_several: bool, ambiguities: list[AmbiguousError]
) -> bool:
    """Whether the several weight files in a folder are the parts of one checkpoint.

    `shared` has the inner paths that its numbered siblings have too.
    """
    assert node.folder
    name, child_names = parse(node.name), [child.name for child in node.children]
    is_numbered = bool(shared) and bool(name.last(*COUNTS_TRAINING, *MAY_COUNT_SAVES))
    # A number that is the same in all of a series' folders is no step.
    if _holds_a_save(node, shared if is_numbered or name.is_only_a_step else ()):
        return False
    families = list(_numbered_families(node))
    if any(parse(family[-1].name).has_step for family in families):
        return False
    are_pieces = all(parse(child).last(Label.PART) for child in child_names)
    if _ACCELERATE_FILE in node.folder.entries:
        return True
    if not families and (are_pieces or filenames.rank_siblings(child_names)):
        return True
    is_called_a_save = name.is_only_a_step or (name.has_step and is_numbered)
    if not (is_one_of_several or is_called_a_save):
        # `500/` may be the first of a series, if its files are different networks.
        return name.text.isdigit() and not families and _are_different_networks(node.children)
    for family in families:
        if (is_called_a_save and _are_indexed(family)) or _are_different_networks(family[-2:]):
            continue
        if is_numbered and parse(family[-1].name).last(*MAY_COUNT_SAVES):
            ambiguities.append(_two_levels(node, family))
        return False
    return True


def _inner_paths(node: Node) -> frozenset[str]:
    """Return the paths of the weights in a folder, from that folder."""
    return frozenset(leaf.path.removeprefix(node.path) for leaf in node.leaves())


def _holds_a_save(node: Node, constant: Collection[str]) -> bool:
    """Whether a name below a folder has a step of its own, other than on the `constant` paths."""
    own_numbers = {number.value for number in parse(node.name).numbers}
    for leaf in node.leaves():
        if leaf.describes_itself and saves_beside_model(leaf):
            return True
        path = leaf.path.removeprefix(node.path)
        for name in () if path in constant else path.split("/"):
            step = parse(name).last(*COUNTS_TRAINING, Label.CHECKPOINT, Label.DATE)
            is_its_own = step is not None and step.value not in own_numbers
            if is_its_own and not name.startswith(_ACCELERATE_STATE_PREFIX):
                return True
    return False


def _numbered_families(node: Node) -> Iterator[list[Node]]:
    """Yield each group of siblings below a folder that differ only in numbers, but no shards."""
    families = defaultdict(list)
    for child in node.children:
        is_state = child.name.startswith(_ACCELERATE_STATE_PREFIX)
        if _numbers_in(child) and not is_state and not filenames.SHARD.fullmatch(child.name):
            families[parse(child.name).shape].append(child)
        if child.folder and not child.describes_itself:
            yield from _numbered_families(child)
    for family in families.values():
        are_shards = parse(family[0].name).last(Label.PART) and _are_indexed(family)
        if len({parse(child.name).text for child in family}) > 1 and not are_shards:
            yield sorted(family, key=_numbers_in)


def _numbers_in(node: Node) -> list[float]:
    return [number.value for number in parse(node.name).numbers if number.label is not Label.PART]


def _are_indexed(family: Sequence[Node]) -> bool:
    """Whether a family's numbers are seeds, or count up from 0, 1 or 2 as those of parts do."""
    columns = zip(*map(_numbers_in, family), strict=False)
    # The first part may have no number: `text_encoder` is followed by `text_encoder_2`.
    count_up = all(are_indices([1, *column]) for column in columns if len(set(column)) > 1)
    return count_up or bool(parse(family[-1].name).last(*COUNTS_RUNS))


def _two_levels(node: Node, family: list[Node]) -> AmbiguousError:
    """Return the error for a numbered folder whose numbered files may be its parts or its saves."""
    # Its siblings hold the same steps, so a format for its content must name this folder.
    inner_format = _format_of(family)
    folder = family[0].path.removeprefix(node.path).rpartition("/")[0]
    formats = [_format_of([node]), inner_format and f"{node.name}{folder}/{inner_format}"]
    names = " and ".join(child.name for child in family[:2])
    problem = f"{node.uri} may be one checkpoint, or hold several: {names} have the same shapes."
    return AmbiguousError(problem, formats)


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

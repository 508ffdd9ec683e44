"""What a file's name says about its content: weights, training state, or one rank's shard."""

import re
from collections import defaultdict
from collections.abc import Sequence

_WEIGHT_SUFFIX = re.compile(r"\.(pt|pth|pt2|ckpt|bin|safetensors)(\.tar)?$", re.I)
_STATE = r"(optimi[sz]er|optim|(lr_)?scheduler|scaler|sampler|rng|random)(_states?|_state_dict)?"
_COUNTER_SUFFIX = r"(\d|[\W_]|epoch|step|iter|rank|state|dict|last|latest|best|final)*"
# `random_crop.pt` is a model; `rng_state_0.pth` and `epoch_3_optimizer.pt` are not.
_TRAINING_STATE = re.compile(
    rf"^({_STATE}|training_args){_COUNTER_SUFFIX}$"
    rf"|^(?!.*model).*(\d|last|latest|best|final)[\W_]{_STATE}$|optim_states",
    re.I,
)
_TRAINERS_LOGS = ("trainer_state.json", "events.out.")
# The sets below hold suffixes, without their dots.
_PLAIN_DATA = set(
    "json jsonl yaml yml toml ini cfg xml html md rst txt log csv tsv jinja py sh ipynb pdf "
    "png jpg jpeg gif bmp webp tif tiff svg wav flac mp3 ogg mp4 avi wandb parquet arrow".split()
)
_OTHER_FRAMEWORKS = set(
    "onnx onnx_data ort gguf ggml h5 hdf5 keras pb tflite msgpack ot mlmodel mlpackage engine "
    "trt pte ptl nemo mar pdparams".split()
)
_OTHER_CONTAINERS = set("pt2 distcp npy npz torchscript jit ts flax joblib".split())
_COMPRESSED = set("gz tgz bz2 xz zst 7z".split())
_TOKENIZERS = {"model", "spm", "gz"}
_LEFTOVERS = set("tmp partial part incomplete bak old".split())
# What tools call a copy that they make of a checkpoint, in another layout or dtype.
_DERIVED_COPY = re.compile(
    r"(?<![a-z])(consolidated|unsharded|merged|converted|export(s|ed)?|hf|huggingface|inference"
    r"|quanti[sz]ed|(fp|bf|int)(4|8|16|32)|(?<=/)global_step\d+(?=/))(?![a-z])",
    re.I,
)
_SHARD_WORD = re.compile(r"(rank|shard|(?<![a-z])[tpme]p)[\W_]?\d", re.I)
SHARD = re.compile(r"(?P<before>.+)-(?P<number>\d+)-of-(?P<count>\d+)(?P<after>\.\w+)")
_RANK = re.compile(r"(rank[_-]?|consolidated\.)(\d+)", re.I)


def stem(name: str) -> str:
    """Return a name without a suffix such as `.pt` or `.pth.tar`."""
    return _WEIGHT_SUFFIX.sub("", name)


def has_weight_suffix(name: str) -> bool:
    """Whether a name ends as a checkpoint's does, and is not hidden."""
    return bool(_WEIGHT_SUFFIX.search(name)) and not name.startswith(".")


def is_training_state(name: str) -> bool:
    """Whether a name is that of a file with the state of an optimizer, a scheduler or the like."""
    return bool(_TRAINING_STATE.search(stem(name)))


def is_weight_file(name: str) -> bool:
    """Whether a file probably holds a model's weights."""
    return has_weight_suffix(name) and not is_training_state(name)


def _suffixes(name: str) -> list[str]:
    return name.lower().split(".")[1:]


def _suffix(name: str) -> str:
    return name.lower().rpartition(".")[2] if "." in name else ""


def is_plain_data(name: str) -> bool:
    """Whether a name is that of text, a picture or a sound, which is never opened for weights."""
    return _suffix(name) in _PLAIN_DATA


def is_for_resuming(name: str) -> bool:
    """Whether a name is that of a trainer's own state or log, rather than of the model's files."""
    is_saved_object = has_weight_suffix(name) or _suffix(name) == "pkl"
    is_state = is_saved_object and is_training_state(name.removesuffix(".pkl"))
    return is_state or name.startswith(_TRAINERS_LOGS)


def is_leftover(name: str) -> bool:
    """Whether a name is that of an unfinished or a replaced copy of a checkpoint."""
    return _suffix(name) in _LEFTOVERS and has_weight_suffix(name.rpartition(".")[0])


def is_derived_copy(path: str) -> bool:
    """Whether a path has a word such as `merged` or `fp16`, which marks a copy of a checkpoint."""
    return bool(_DERIVED_COPY.search(f"/{path}"))


def is_other_framework(name: str) -> bool:
    """Whether a name suggests weights in a format that we cannot read."""
    suffixes = _suffixes(name)
    # As in `model.pt.gz`, and in TensorFlow's `model.ckpt.index`.
    has_inner_weight_suffix = any(has_weight_suffix(f"x.{suffix}") for suffix in suffixes[:-1])
    if has_inner_weight_suffix and not has_weight_suffix(name):
        return True
    return not _OTHER_FRAMEWORKS.isdisjoint(suffixes[-2:])  # two, for `model.onnx.data`


def may_be_tokenizer(name: str) -> bool:
    """Whether a binary file's name is one that vocabularies have."""
    return _suffix(name) in _TOKENIZERS and "tar" not in _suffixes(name)


def promises_other_format(name: str) -> bool:
    """Whether a torch or safetensors file with this name would be taken for something else."""
    # torch's own files are zips, and its tutorials call them `.tar`.
    return _suffix(name) in _OTHER_FRAMEWORKS | _OTHER_CONTAINERS | _COMPRESSED | _PLAIN_DATA


def rank_siblings(paths: Sequence[str]) -> list[str]:
    """Return some paths that differ only in a rank number, and so hold pieces of one model."""
    groups = defaultdict(set)
    for path in paths:
        groups[_RANK.sub(r"\1", path)].add(path)
    for group in groups.values():
        ranks = [int(number) for path in group for _, number in _RANK.findall(path)]
        # Ranks count from 0, unlike the ranks in a LoRA sweep.
        if len(group) > 1 and 0 in ranks:
            return sorted(group)
    return []


def numbered_shards(paths: Sequence[str]) -> list[str]:
    """Return some paths that seem to be numbered shards of one checkpoint, or an empty list.

    They differ only in numbers that start at 0, are padded with zeros, or follow a word such as
    `rank`.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[re.sub(r"\d+", "0", path)].append(path)
    for pattern, group in groups.items():
        columns = zip(*(re.findall(r"\d+", path) for path in group), strict=True)
        varying = [number for column in columns if len(set(column)) > 1 for number in column]
        has_leading_zero = any(number.startswith("0") for number in varying)
        if varying and (has_leading_zero or _SHARD_WORD.search(pattern)):
            return group
    return []

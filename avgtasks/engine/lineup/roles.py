"""What a tensor's name says that it is."""

from avgtasks.formats.sections import words

_EMBEDDING_WORDS = set("emb embed embedding embeddings wte shared".split())
_TOKEN_WORDS = set("tok token tokens word words vocab lm mlm predictions".split())
_POSITION_WORDS = set("pos position positions positional wpe patch type".split())
_HEAD_WORDS = set(
    "head heads classifier classification cls class score logits fc out output outputs qa".split()
)
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var", "moving_variance")


def _layer_words(name: str) -> set[str]:
    return words(" ".join(name.split(".")[-2:]))


def is_embedding(name: str) -> bool:
    """Whether it is called a table of tokens' vectors."""
    found = _layer_words(name)
    return bool(found & _EMBEDDING_WORDS) and not found & (_POSITION_WORDS | {"out", "head"})


def is_token_head(name: str) -> bool:
    """Whether it is called the layer that scores each token, which is often tied."""
    found = words(" ".join(name.split(".")[-3:]))
    if is_embedding(name) or found & {"classifier", "classification"}:
        return False
    return {"embed", "out"} <= found or bool(found & _TOKEN_WORDS)


def has_token_rows(name: str) -> bool:
    """Whether its rows stand for tokens."""
    return is_embedding(name) or is_token_head(name)


def is_head(name: str) -> bool:
    """Whether it is called an output layer, and lies in no numbered block."""
    parts = name.split(".")
    return bool(words(name) & _HEAD_WORDS) and not any(part.isdigit() for part in parts[1:-2])


def is_running_statistic(name: str) -> bool:
    """Whether it is a norm layer's mean or variance of its inputs."""
    return name.endswith(_STATISTICS)

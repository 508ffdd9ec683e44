"""The names that avgtasks stores in MLflow. docs/lineage.md describes them; none may change."""

CURRENT_SCHEMA = 1
# A tag of every run and every version that avgtasks creates.
SCHEMA = "avgtasks.schema"
# A file in each version, and in its run.
LINEAGE_FILE = "avgtasks.json"
# A tag that starts otherwise is a user's.
OUR_PREFIXES = ("avgtasks.", "mlflow.")

# What starts the names of the metrics that `follow` logs to a training's run.
CURVE_PREFIX = "avgtasks/"

# Tags of runs and of logged models.
MODEL = "avgtasks.model"
VERSION = "avgtasks.version"
OUTCOME = "avgtasks.outcome"
FLOW_RUN = "avgtasks.prefect.flow_run_id"
FLOW_RUN_URL = "avgtasks.prefect.url"
CODE = "avgtasks.code"
TEMPORARY = "avgtasks.temporary"
DESCRIPTION = "mlflow.note.content"

# The params that a result's run and model have beside the recipe's keys.
INPUT_COUNT = "inputs"
CHOSEN_CANDIDATE = "chosen"


class RegistryTag:
    """The tags of versions and registered models. Only `read_tags` and `write_tags` use them."""

    KEY = "avgtasks.key"
    # The hashes that only avgtasks reads. They share a tag, as MLflow gives each tag a line.
    HASHES = "avgtasks.hashes"
    FLAVOR = "avgtasks.flavor"
    INPUTS = "avgtasks.inputs"
    BASE = "avgtasks.base"
    VERIFIED = "avgtasks.verified"
    SCORES = "avgtasks.scores"
    # The verdict in force, if the recipe has no alias.
    VERDICT = "avgtasks.verdict"

    # What 0.1.0 wrote in place of HASHES. The last is a prefix of each cache key.
    OLD_BUILD = "avgtasks.build"
    OLD_WEIGHTS_HASH = "avgtasks.weights"
    OLD_CACHE_KEY = "avgtasks.seen."

    # Prefixes, with what follows each.
    HISTORY = "avgtasks.history."  # the event's position, from 0001 on
    VERDICT_FOR = "avgtasks.verdict."  # an alias
    RECHECKED = "avgtasks.rechecked"  # a dot and an alias, if the recipe has one
    PREVIOUS = "avgtasks.previous."  # an alias
    ROLLED_BACK = "avgtasks.rolled_back."  # an alias; on the registered model, as in REFUSED

    # Prefixes of the registered model's tags.
    PRUNED = "avgtasks.pruned."  # a version's number
    HOLDER = "avgtasks.holder."  # an alias
    REFUSED = "avgtasks.refused."  # an alias, a dot and a hash of weights

    @classmethod
    def verdict(cls, alias: str | None) -> str:
        return cls.VERDICT_FOR + alias if alias else cls.VERDICT

    @classmethod
    def rechecked(cls, alias: str | None) -> str:
        return f"{cls.RECHECKED}.{alias}" if alias else cls.RECHECKED

    @classmethod
    def held_back(cls, alias: str, weights_hash: str, is_refused: bool = False) -> str:
        """Return the registered model's tag for weights that a person has kept from an alias."""
        return f"{cls.REFUSED if is_refused else cls.ROLLED_BACK}{alias}.{weights_hash}"

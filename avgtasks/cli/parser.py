"""Define the subcommands and their flags."""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, get_args

from avgtasks.redaction import redact
from avgtasks.settings.evaluation import Mode, SearchMethod
from avgtasks.settings.merge import METHODS
from avgtasks.settings.options import Dtype, Integers, Keys

_AddCommand = Callable[..., argparse.ArgumentParser]

_DESCRIPTION = "Average PyTorch checkpoints, then evaluate, register and promote the result."
_EPILOG = """\
`avgtasks COMMAND --help` has a command's options. Servers are named by
MLFLOW_TRACKING_URI and PREFECT_API_URL. Exit status: 0 done, 2 the input or the
recipe is at fault, 3 a promotion is blocked, 1 anything else."""
# The subcommands by topic, each with its summary and the arguments of an example.
_COMMANDS = {
    "Checkpoints, with no server": {
        "average": ("average or merge checkpoints", "checkpoints/ --last 3 -o average.pt"),
        "inspect": ("show what checkpoints hold, and whether they fit together", "checkpoints/"),
        "follow": (
            "keep a running training's saves, and score their averages",
            "out/ --keep kept/ --windows 4,8,16",
        ),
    },
    "Recipes, which register the average in MLflow": {
        "init": ("print a working recipe for a run, or for a folder", "$RUN_ID > recipe.yaml"),
        "plan": ("show what a recipe would average, and why", "recipe.yaml"),
        "run": ("average, evaluate, register and promote", "recipe.yaml --dry-run"),
        "demo": ("train a small network, and do all of that to it", "--folder demo"),
    },
    "Schedules, with a Prefect server": {
        "deploy": ("have a work pool run a recipe", 'recipe.yaml --pool cpu --cron "0 3 * * *"'),
        "serve": ("have this machine run a recipe, until Ctrl-C", 'recipe.yaml --cron "0 3 * * *"'),
        "trigger": ("have a model's deployments average a run that has ended", "digits $RUN_ID"),
    },
    "Versions and aliases": {
        "history": ("show a model's aliases, versions and verdicts", "digits --plot history.png"),
        "promote": ("judge an existing version again", "recipe.yaml --version 3"),
        "approve": ("give the alias to a version that waits for approval", "digits --version 3"),
        "refuse": ("keep the alias from a version that waits for approval", "digits --version 3"),
        "rollback": ("give an alias back to its previous holder", "digits --alias champion"),
        "prune": ("delete old versions that lost, and what killed runs left", "digits --keep 5"),
    },
}
_LAYERS_EXAMPLE = """'[{"match": "head.*", "scale": 1}]'"""
# The arguments that several subcommands take, with their keywords for `add_argument`.
_SHARED: dict[str, dict[str, Any]] = {
    "inputs": {
        "nargs": "+",
        "metavar": "INPUT",
        "help": "files, checkpoint folders, folders of checkpoints or globs",
    },
    "recipe": {"metavar": "RECIPE", "help": "a YAML file; `avgtasks init` prints one"},
    "name": {"metavar": "NAME", "help": "the registered model"},
    "--json": {"action": "store_true", "help": "print one JSON object"},
    "--section": {"metavar": "NAME", "help": "use only this set of weights, such as model_ema"},
    "--step-format": {
        "metavar": "FORMAT",
        "help": "which files are the series and where their step is, such as 'ckpt_{step}.pt'",
    },
    "--evaluate": {
        "metavar": "COMMAND",
        "help": "such as 'python eval.py {path}'; its last line is a number or a JSON object",
    },
    "--metric": {"metavar": "NAME", "help": "the score that counts"},
    "--mode": {
        "choices": get_args(Mode),
        "type": str.lower,
        "help": "whether it should be low or high, unless its name shows that",
    },
    "--timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "for the command (default: 6 hours)",
    },
    "--dask": {"metavar": "ADDRESS", "help": "spread the work over this Dask scheduler's workers"},
    "--cron": {"metavar": "EXPR", "help": "a schedule in UTC, such as '0 3 * * *'"},
    "--name": {"help": "the deployment's name (default: the model's)"},
    "--connection": {"metavar": "BLOCK", "help": "the MLflow Connection block that runs use"},
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Mask the secrets in what is quoted, such as the rest of a command without quotes."""
        super().error(redact(message))


class _VersionAction(argparse.Action):
    """The --version flag. Unlike argparse's own, it looks up its text only when it is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version

        from avgtasks.engine import kernel

        print(f"avgtasks {version('avgtasks')}, averaging with {kernel.describe()}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line. The subcommand's name goes to `command`."""
    parser = _Parser(
        prog="avgtasks",
        description=f"{_DESCRIPTION}\n\n{_list_commands()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="avgtasks COMMAND ...",
        epilog=_EPILOG,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version",
        action=_VersionAction,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the version, and which arithmetic is in use",
    )
    # The description lists them instead, as argparse cannot put them in groups.
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", prog="avgtasks", help=argparse.SUPPRESS
    )
    helps = {name: texts for group in _COMMANDS.values() for name, texts in group.items()}

    def add(name: str, *shared: str) -> argparse.ArgumentParser:
        """Add a subcommand, with some of the `_SHARED` arguments."""
        summary, example = helps[name]
        command = commands.add_parser(
            name,
            description=f"{summary}\n\nexample:\n  avgtasks {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        for option in shared:
            command.add_argument(option, **_SHARED[option])
        return command

    _add_checkpoint_commands(add)
    _add_follow_command(add)
    _add_recipe_commands(add)
    _add_deployment_commands(add)
    _add_version_commands(add)
    demo = add("demo")
    demo.add_argument("--folder", default="avgtasks-demo", help="default: avgtasks-demo")
    return parser


def _list_commands() -> str:
    groups = []
    for title, commands in _COMMANDS.items():
        lines = [f"{title}:"]
        for name, (summary, example) in commands.items():
            lines += [f"  {name:10}{summary}", f"  {'':10}  $ avgtasks {name} {example}"]
        groups.append("\n".join(lines))
    return "\n\n".join(groups)


def _add_checkpoint_commands(add: _AddCommand) -> None:
    shared = "inputs", "--section", "--step-format", "--json"
    average = add("average", *shared)
    _add_average_options(average)
    _add_merge_options(average)
    _add_evaluator_options(average)
    add("inspect", *shared)


def _add_follow_command(add_command: _AddCommand) -> None:
    add = add_command("follow", "--json", "--section", "--step-format").add_argument
    add(
        "target", metavar="INPUT", help="where the trainer saves; or a recipe with a follow section"
    )
    add("--keep", metavar="DIR", help="a folder for the copies, as many as the widest window")
    add("--windows", metavar="N,N", help="how many of the latest saves to average, such as 4,8,16")
    for flag in ("--evaluate", "--metric", "--mode", "--timeout"):
        add(flag, **_SHARED[flag])
    add("--run", metavar="RUN_ID", help="log the scores to this MLflow run, and end when it does")
    add("--plot", metavar="FILE", help="draw the curves in a .png, .svg or .pdf file")
    add("--once", action="store_true", help="do what is due now, and end")


def _add_recipe_commands(add: _AddCommand) -> None:
    init = add("init")
    summary = "a run's id; or files, folders, globs or URIs of checkpoints"
    init.add_argument("targets", nargs="+", metavar="RUN_ID", help=summary)
    summary = "where the run's checkpoints are, if MLflow lacks them and init cannot tell"
    init.add_argument("--paths", nargs="+", action="extend", metavar="PATH", help=summary)
    add("plan", "recipe", "--json")
    run = add("run", "recipe", "--json", "--dask")
    run.add_argument("--verbose", action="store_true", help="show Prefect's log")
    run.add_argument(
        "--force", action="store_true", help="search and judge again, even if nothing seems new"
    )
    summary = "average, score and give the verdict, but write nothing to MLflow"
    run.add_argument("--dry-run", action="store_true", help=summary)


def _add_deployment_commands(add: _AddCommand) -> None:
    unattended = "recipe", "--cron", "--name", "--connection", "--dask"
    deploy = add("deploy", *unattended)
    deploy.add_argument("--pool", required=True, metavar="NAME", help="the work pool")
    deploy.add_argument("--gpu-pool", metavar="NAME", help="fetch, average and evaluate there")
    deploy.add_argument(
        "--gpu-timeout",
        type=float,
        metavar="SECONDS",
        help="cancel a GPU job then (default: 6 hours)",
    )
    add("serve", *unattended)
    trigger = add("trigger")
    trigger.add_argument("name", metavar="NAME", help="the recipe's register.name")
    trigger.add_argument("run_id", metavar="RUN_ID")


def _add_version_commands(add: _AddCommand) -> None:
    promote = add("promote", "recipe", "--json")
    promote.add_argument("--version", type=int, required=True, metavar="N")
    promote.add_argument("--override", metavar="REASON", help="promote it even if it loses")
    promote.add_argument("--alias", help="default: the recipe's promote.alias")
    for name in ("approve", "refuse"):
        answer = add(name, "name")
        answer.add_argument("--version", type=int, required=True, metavar="N")
        answer.add_argument("--alias", default="champion", help="default: champion")
        answer.add_argument("--by", metavar="NAME", help="for the record (default: your login)")
    history = add("history", "name", "--json")
    summary = "draw each alias's score over time in a .png, .svg or .pdf file"
    history.add_argument("--plot", metavar="FILE", help=summary)
    prune = add("prune", "name", "--json")
    summary = "how many of the newest losing versions stay"
    prune.add_argument("--keep", type=int, required=True, metavar="N", help=summary)
    prune.add_argument("--yes", action="store_true", help="delete; without it, prune only lists")
    rollback = add("rollback", "name")
    rollback.add_argument("--alias", default="champion", help="default: champion")


def _one_of(words: Iterable[str]) -> dict[str, Any]:
    """Return the settings of a flag that takes a fixed word, in any letter case."""
    return {"choices": words, "type": str.lower}


def _parse_layers(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}. Write JSON, as in {_LAYERS_EXAMPLE}") from None


def _add_average_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    output = add("-o", "--output", required=True, help="a .pt or .safetensors file, or a folder")

    class DryRun(argparse.Action):
        """The --dry-run flag, with which --output is no longer required."""

        def __call__(self, parser: object, namespace: argparse.Namespace, *_: Any) -> None:
            namespace.dry_run, output.required = True, False

    summary = "show what would be used and left out, and why; needs no output"
    add("--dry-run", action=DryRun, nargs=0, default=False, help=summary)
    add("--last", type=int, metavar="N", help="the N newest, by the number in the name")
    add("--steps", metavar="A:B", help="an inclusive range of those numbers")
    add(
        "--weights",
        default="uniform",
        help="uniform (default), linear, sqrt, ema:DECAY or W1,W2,...",
    )
    add("--dtype", **_one_of(get_args(Dtype)), default="same", help="of the output (default: same)")
    add("--like", metavar="FOLDER", help="write a Hugging Face folder with this one's config")
    add("--weights-only", action="store_true", help="leave out optimizer state and settings")
    add("--integers", **_one_of(get_args(Integers)), help="for integer tensors that differ")
    add("--keys", **_one_of(get_args(Keys)), default="strict", help="common: average what matches")
    add("--device", default="auto", help="auto (default: the CPU), cpu, cuda or cuda:N")
    add("--force", action="store_true", help="replace an earlier result")

    # Before Python 3.14, argparse takes the value in `--weights -1,1` for a flag.
    command._negative_number_matcher = re.compile(r"-\.?\d")


def _add_merge_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("merging with a base").add_argument
    add("--base", metavar="URI", help="the model that the inputs were fine-tuned from")
    add(
        "--method", **_one_of(METHODS), metavar="NAME", help=f"{', '.join(METHODS)} (default: mean)"
    )
    add("--scale", type=float, help="how far to go from the base (default: 1; for slerp, 0.5)")
    add("--density", type=float, help="the share that TIES and DARE keep (default: 0.2)")
    add("--seed", type=int, help="of DARE's draws (default: 0)")
    add(
        "--layers",
        type=_parse_layers,
        metavar="JSON",
        help=f"settings by name, as in {_LAYERS_EXAMPLE}",
    )


def _add_evaluator_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("letting an evaluator choose").add_argument
    for flag in ("--evaluate", "--metric", "--mode", "--timeout"):
        add(flag, **_SHARED[flag])
    add("--search", **_one_of(get_args(SearchMethod)), default="none", help="keep the best mix")
    add("--best", type=int, metavar="N", help="score each checkpoint, and use the N best")
    add("--budget", type=int, metavar="N", help="the most evaluations in a search (default: 100)")
    add("--plot", metavar="FILE", help="draw the scores in a .png, .svg or .pdf file")

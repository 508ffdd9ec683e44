"""Scoring a language model with lm-evaluation-harness, and reading its results.

The harness scores each document. Those scores are passed on as per-example scores, so that the gate
can put a confidence interval on a gain.
"""

from __future__ import annotations

import functools
import io
import logging
import math
import numbers
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.score import PER_EXAMPLE, Evaluator, Floats, legal_key
from avgtasks.models.user_code import UserCode, blamed
from avgtasks.storage import expand_home
from avgtasks.utils.lazy import torch

# What the harness's `simple_evaluate` returns.
HarnessResults = Mapping[str, Any]

_TASK_FILES = (".yaml", ".yml")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "tokenizer.model")


class HarnessEvaluator(Evaluator):
    """An evaluator that runs lm-evaluation-harness on a model.

    `options` is a recipe's `lm_eval` section. The tokenizer is that of the checkpoint
    `described_by`.
    """

    def __init__(
        self,
        code: UserCode,
        options: Mapping[str, Any],
        metric: str,
        device: torch.device,
        described_by: Checkpoint | None,
    ) -> None:
        super().__init__(code, harness_name(options), {}, metric, device)
        self._options, self._described_by = options, described_by

    def _result_for(self, model: torch.nn.Module) -> Any:
        manager, tasks = self._tasks
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        options = self._options
        with _quiet(), _tied_as_it_is(model):
            results = simple_evaluate(
                model=HFLM(model, tokenizer=self._tokenizer, batch_size=options["batch_size"]),
                tasks=tasks,
                task_manager=manager,
                num_fewshot=options["num_fewshot"],
                limit=options["limit"],
                apply_chat_template=options["apply_chat_template"],
                bootstrap_iters=0,
            )
        return scores_in(results, self.metric)

    @functools.cached_property
    def _tasks(self) -> tuple[Any, list[str]]:
        return _load_tasks(self.code.folder, self._options)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        checkpoint = self._described_by
        if checkpoint and not checkpoint.sidecars.keys().isdisjoint(_TOKENIZER_FILES):
            with tempfile.TemporaryDirectory() as folder:
                for name, open_file in checkpoint.sidecars.items():
                    if "/" not in name:
                        source = open_file()
                        Path(folder, name).write_bytes(source.read_metadata(0, source.size))
                return AutoTokenizer.from_pretrained(folder)
        return AutoTokenizer.from_pretrained(
            _fallback_tokenizer(self.code, self._options, checkpoint)
        )


def _fallback_tokenizer(
    code: UserCode, options: Mapping[str, Any], checkpoint: Checkpoint | None
) -> str:
    """Return the tokenizer's folder or Hub name, for a checkpoint that has none of its own."""
    if name := options["tokenizer"]:
        return _path_or_name(code.folder, name)
    adapter = checkpoint.adapter_config if checkpoint else None
    if adapter and (base := adapter.get("base_model_name_or_path")):
        return str(base)
    owner = checkpoint.name if checkpoint else "The model"
    raise InputError(
        f"{owner} has no tokenizer, which lm_eval needs. Name one with lm_eval.tokenizer, or give "
        "the Trainer a processing_class."
    )


def harness_name(options: Mapping[str, Any]) -> str:
    return f"lm_eval ({listing(options['tasks'], 4)})"


def task_paths(options: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the task files that an `lm_eval` section names, and its `include_path`."""
    files = [task for task in options["tasks"] if task.endswith(_TASK_FILES)]
    return tuple(filter(None, [*files, options["include_path"]]))


def check_harness(folder: Path, paths: Sequence[str]) -> None:
    """Raise if the harness is not installed, or a task file is not there."""
    if find_spec("lm_eval") is None:
        raise InputError(
            "lm_eval needs lm-evaluation-harness. Install avgtasks with its `lm-eval` extra."
        )
    for name in paths:
        if not (folder / expand_home(name)).exists():
            raise InputError(f"lm_eval finds no {name} in {folder}. Check the path.")


def _load_tasks(folder: Path, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Return the harness's index of tasks, and the recipe's tasks as the harness takes them."""
    check_harness(folder, task_paths(options))
    from lm_eval.tasks import TaskManager

    include_path = options["include_path"] and _path_or_name(folder, options["include_path"])
    tasks = [_path_or_name(folder, t) if t.endswith(_TASK_FILES) else t for t in options["tasks"]]
    with blamed("Reading lm_eval's tasks"):
        manager = TaskManager(include_path=include_path)
    for task in tasks:
        if not Path(task).is_file() and task not in manager.all_tasks:
            hint = suggestion(task, manager.all_tasks) or " For your own, set include_path."
            raise InputError(f"lm_eval has no task {task!r}.{hint}")
    return manager, tasks


def _path_or_name(folder: Path, name: str) -> str:
    """Return the path of that name in the recipe's folder if it exists, or else the name."""
    path = folder / expand_home(name)
    return str(path) if path.exists() else name


@contextmanager
def _tied_as_it_is(model: torch.nn.Module) -> Iterator[None]:
    """Keep the harness from tying embeddings by the config, where they were loaded apart."""
    vars(model)["tie_weights"] = lambda *_, **__: None
    try:
        yield
    finally:
        del vars(model)["tie_weights"]


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the harness's progress bars, and its advice on what is done on purpose here."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def scores_in(results: HarnessResults, metric: str) -> dict[str, Any]:
    """Return each metric as `TASK/NAME`, and as `NAME` for its mean over the tasks asked for.

    The documents' scores for `metric` are under `per_example`, if their mean gives that metric.
    """
    subtasks = results.get("group_subtasks") or {}
    in_groups = {name for names in subtasks.values() for name in names}
    # The (task, key in the harness's results) that each of our names is the mean of.
    terms: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for task, values in results["results"].items():
        for key, value in values.items():
            name, _, answer_filter = key.partition(",")
            if answer_filter and isinstance(value, numbers.Real) and not name.endswith("_stderr"):
                # `acc,none` is called `acc`, unless the recipe's metric spells it out.
                is_short = answer_filter == "none" and not metric.endswith(legal_key(key))
                name = name if is_short else key
                terms[legal_key(f"{task}/{name}")].append((task, key))
                if task not in in_groups:
                    terms[legal_key(name)].append((task, key))
    scores: dict[str, Any] = {
        name: sum(results["results"][task][key] for task, key in parts) / len(parts)
        for name, parts in terms.items()
    }
    if metric in terms:
        parts = [_document_scores(results, task, key) for task, key in terms[metric]]
        if (joined := _join_tasks(parts, scores[metric])) is not None:
            scores[PER_EXAMPLE] = joined
    return scores


def _document_scores(results: HarnessResults, task: str, key: str) -> Floats | None:
    """Return a number for each document of a task or a group, such that their mean is its score."""
    score = results["results"].get(task, {}).get(key)
    if score is None:
        return None
    if children := (results.get("group_subtasks") or {}).get(task):
        return _join_tasks([_document_scores(results, child, key) for child in children], score)
    name, _, answer_filter = key.partition(",")
    samples = sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
    values = [s[name] for s in samples if name in s and s.get("filter", "none") == answer_filter]
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):  # texts, as BLEU has
        return None
    with np.errstate(all="ignore"):
        return next(
            (found for found in _possible_document_scores(array) if _has_mean(found, score)), None
        )


def _possible_document_scores(values: Floats) -> Iterator[Floats]:
    """Yield the documents' scores as if the metric were a mean, bits per byte, or a perplexity.

    The last two are not means. For those, a document's number is the whole score plus that
    document's influence on it, to first order.
    """
    if values.ndim == 1 and len(values):
        yield values
        values = np.stack([values, np.ones(len(values))], axis=1)
    if values.ndim == 2 and values.shape[1] == 2:
        log_likelihoods, lengths = values.T
        loss = -log_likelihoods.sum() / lengths.sum()
        influences = (-log_likelihoods - loss * lengths) / lengths.mean()
        yield (loss + influences) / math.log(2)
        yield np.exp(loss) * (1 + influences)


def _join_tasks(parts: list[Floats | None], score: float) -> Floats | None:
    """Return several tasks' document scores as one array whose mean is `score`, if there is one.

    A group's score gives either each document or each task the same weight.
    """
    found = [part for part in parts if part is not None]
    if not found or len(found) < len(parts):
        return None
    pooled = np.concatenate(found)
    are_of_one_size = len({len(part) for part in found}) == 1
    if are_of_one_size and _has_mean(pooled, score):
        return pooled
    tasks_count_alike = _has_mean(np.array([part.mean() for part in found]), score)
    if tasks_count_alike:
        # Scaled around each task's own mean, so that their sizes do not add to the scatter.
        total, count = len(pooled), len(found)
        return np.concatenate(
            [score + (part - part.mean()) * total / (count * len(part)) for part in found]
        )
    return pooled if _has_mean(pooled, score) else None


def _has_mean(values: Floats, score: float) -> bool:
    return math.isclose(values.mean(), score, rel_tol=1e-6, abs_tol=1e-12)

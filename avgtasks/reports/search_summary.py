"""What a search tried and what it chose, for the report's sentences, table and picture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from avgtasks.records import ScoredCandidate, Selection, Trial
from avgtasks.settings.evaluation import Mode
from avgtasks.utils.tables import number


@dataclass(frozen=True)
class SearchSummary:
    """The checkpoints, the scored candidates and the winner. Without a search, there is none."""

    selection: Selection
    trials: Sequence[Trial]
    winner: Trial | None
    # The evaluator's metric, and the one that the checkpoints were ranked by.
    metric: str
    ranking_metric: str
    mode: Mode
    # The gate's score of the average, the best input and the holder, by a name to show.
    contenders: Mapping[str, float] = field(default_factory=dict)

    @property
    def sign(self) -> int:
        """The factor that turns a score into one of which lower is better."""
        return -1 if self.mode == "max" else 1

    def is_winner(self, trial: Trial) -> bool:
        return self.winner is not None and trial.candidate == self.winner.candidate

    def candidates(self) -> list[ScoredCandidate]:
        """Return the chosen candidates, and then the others from the best to the worst.

        Without a winner, the checkpoints that were averaged count as chosen.
        """
        used = {ref.label for ref in self.selection.used}
        rows = [
            ScoredCandidate(
                trial.candidate.name + (" (breaks a guard)" if trial.breaks_a_guard else ""),
                len(trial.candidate.members),
                trial.score,
                self.is_winner(trial) if self.winner else trial.candidate.label in used,
                trial.metrics,
            )
            for trial in self.trials
        ]

        def order(row: ScoredCandidate) -> tuple[bool, float]:
            loss = self.sign * row.score if math.isfinite(row.score) else math.inf
            return not row.chosen, loss

        return sorted(rows, key=order)

    def describe(self) -> str:
        """Return a few sentences on the search and its winner."""
        assert self.winner
        mix, count = self.winner.candidate, len(self.selection.checkpoints)
        tried = f"The search tried {len(self.trials)} candidates from {count} checkpoints"
        if mix.single is None:
            refreshed = ", with BatchNorm refreshed" if mix.refreshed else ""
            chosen = f"a mix of {len(mix.members)}" if len(mix.members) > 1 else mix.label
            tried += f", and chose {chosen}{refreshed}"
        return " ".join([f"{tried}.", *self.remarks()])

    def remarks(self) -> list[str]:
        """Return a sentence on what may surprise about the winner, if anything does."""
        if self.winner is None:
            return []
        if self.winner.breaks_a_guard:
            return ["No candidate keeps to the guards. This one comes closest."]
        if (mix := self.winner.candidate).single is not None:
            return [f"No mix beat {mix.label}, so that alone is the result."]
        winners_loss = self.sign * self.winner.score
        better_trials = [t for t in self.trials if self.sign * t.score < winners_loss]
        better = [trial.candidate for trial in better_trials if not trial.breaks_a_guard]
        if alone := [other.label for other in better if other.single is not None]:
            return [f"{alone[0]} scored better as it was saved, without the settings given."]
        if mix.merge.scale == 0 and not mix.merge.layers:
            return ["At scale 0, the merged weights are the base's own."]
        if better:
            return ["The chosen mix is the widest and plainest within noise of the best score."]
        return ["The candidates that scored better break a guard."] if better_trials else []


def candidate_table(candidates: Sequence[ScoredCandidate], metric: str) -> list[Sequence[str]]:
    """Return a header, and a row for each candidate with all its scores. `metric` comes first."""
    names = {name: None for row in candidates for name in row.metrics if name != metric}
    rows: list[Sequence[str]] = [["candidate", "checkpoints", metric, *names]]
    for row in candidates:
        others = [number(row.metrics[name]) if name in row.metrics else "" for name in names]
        label = row.name + (" (chosen)" if row.chosen else "")
        rows.append([label, str(row.checkpoints), number(row.score), *others])
    return rows

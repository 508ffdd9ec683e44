"""What was tried and what came of it, as the picture and the table of candidates show it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from avgtasks.records import ScoredCandidate, Selection, Trial
from avgtasks.settings.evaluation import Mode
from avgtasks.utils.tables import number


@dataclass(frozen=True)
class SearchSummary:
    selection: Selection
    trials: Sequence[Trial]
    winner: Trial | None
    # The evaluator's metric, and the one that the checkpoints were ranked by.
    metric: str
    ranking_metric: str
    mode: Mode
    # The gate's score of the average, the best input and the holder, by a name to show.
    contenders: Mapping[str, float] = field(default_factory=dict)

    def is_winner(self, trial: Trial) -> bool:
        return self.winner is not None and trial.candidate == self.winner.candidate

    def candidates(self) -> list[ScoredCandidate]:
        """The chosen first, and then the best first. Without a winner, the used are the chosen."""
        sign, used = -1 if self.mode == "max" else 1, {ref.label for ref in self.selection.used}
        rows = [
            ScoredCandidate(
                trial.candidate.name,
                len(trial.candidate.members),
                trial.score,
                self.is_winner(trial) if self.winner else trial.candidate.label in used,
            )
            for trial in self.trials
        ]

        def order(row: ScoredCandidate) -> tuple[bool, float]:
            return not row.chosen, sign * row.score if math.isfinite(row.score) else math.inf

        return sorted(rows, key=order)

    def account(self) -> str:
        """A few sentences on the search and its winner."""
        assert self.winner
        mix, count = self.winner.candidate, len(self.selection.checkpoints)
        tried = f"The search tried {len(self.trials)} candidates from {count} checkpoints"
        if mix.single is None:
            refreshed = ", with BatchNorm refreshed" if mix.refreshed else ""
            chosen = f"a mix of {len(mix.members)}" if len(mix.members) > 1 else mix.label
            tried += f", and chose {chosen}{refreshed}"
        return " ".join([f"{tried}.", *self.remarks()])

    def remarks(self) -> list[str]:
        """What may surprise about the winner."""
        if self.winner is None:
            return []
        if (mix := self.winner.candidate).single is not None:
            return [f"No mix beat {mix.label}, so that alone is the result."]
        sign = -1 if self.mode == "max" else 1
        better = [t.candidate for t in self.trials if sign * t.score < sign * self.winner.score]
        if alone := [other.label for other in better if other.single is not None]:
            return [f"{alone[0]} scored better as it was saved, without the settings given."]
        if mix.merge.scale == 0 and not mix.merge.layers:
            return ["At scale 0, the merged weights are the base's own."]
        if better:
            return ["The chosen mix is the widest and plainest within noise of the best score."]
        return []


def candidate_rows(candidates: Sequence[ScoredCandidate]) -> list[Sequence[str]]:
    return [
        [row.name + (" (chosen)" if row.chosen else ""), str(row.checkpoints), number(row.score)]
        for row in candidates
    ]

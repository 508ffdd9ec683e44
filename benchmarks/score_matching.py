"""Every synthetic training loop: how often its scores and its newest checkpoints come out right."""

import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import loops

OUTCOMES = ("right", "refused", "wrong")
JUDGES = {"scores": loops.judge_scores, "newest": loops.judge_newest}
WENT_BACK = "resumed, and the steps show it"
TIMES = loops.USABLE_TIMES + loops.OTHER_TIMES


def sweep():
    """The outcomes by question, kind of times and ending."""
    counts = defaultdict(Counter)
    for loop in loops.every_loop():
        played = loops.play(loop)
        if not loops.can_be_ranked(played):
            continue
        went_back = loop.ending == "resumed" and played.evidence().history.rewinds
        for times in TIMES:
            seen = loops.seen_with(times, played, loop.seed)
            for question, judge in JUDGES.items():
                outcome = judge(seen)
                counts[question, times, loop.ending][outcome] += 1
                if went_back:
                    counts[question, times, WENT_BACK][outcome] += 1
                counts[question, times, "all"][outcome] += 1
    return counts


def shares(count):
    right, refused, wrong = (100 * count[outcome] / count.total() for outcome in OUTCOMES)
    return f"{right:.1f} / {refused:.1f} / {wrong:.2f}"


def main():
    counts = sweep()
    endings = ("all", *loops.CHOICES["ending"], WENT_BACK)
    print(f"{counts['scores', 'exact', 'all'].total():,} loops; % right / refused / wrong")
    for question in JUDGES:
        print(f"\n| {question}: times | {' | '.join(endings)} |\n|{'---|' * (len(endings) + 1)}")
        for times in TIMES:
            cells = [shares(counts[question, times, ending]) for ending in endings]
            print(f"| {times} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

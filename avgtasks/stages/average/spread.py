"""How the average stage hands out work, to this process or to a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from avgtasks.recipe.needs import Making
from avgtasks.records import Selection
from avgtasks.session import Session

# Prepares a machine once, and gives the function that does one item there.
Work = Callable[[Session, Making, Selection], AbstractContextManager[Callable[[Any], Any]]]
# Gives the function that does a batch of items, somewhere, and returns their results in order.
Spread = Callable[[Work, Selection], AbstractContextManager[Callable[[Sequence[Any]], list[Any]]]]


def in_this_process(session: Session, making: Making) -> Spread:
    @contextmanager
    def spread(work: Work, selection: Selection) -> Iterator[Callable[[Sequence[Any]], list[Any]]]:
        with work(session, making, selection) as do:
            yield lambda items: [do(item) for item in items]

    return spread

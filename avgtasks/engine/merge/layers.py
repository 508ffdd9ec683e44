"""Which of a merge's `layers` applies to each weight."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

from avgtasks.errors import InputError, listing
from avgtasks.settings.merge import Layer


def assign(
    layers: Sequence[Layer], tied: Mapping[str, Sequence[str]], model: str
) -> tuple[dict[str, Layer], list[str]]:
    """The first layer that matches any name of each weight, and a notice for each layer.

    `tied` has, for each name, all the names of that weight. Raises if a pattern matches none.
    """
    chosen: dict[str, Layer] = {}
    notices = []
    for layer in layers:
        pattern = re.compile(fnmatch.translate(layer.match))
        matched = [name for name, twins in tied.items() if any(map(pattern.match, twins))]
        if not matched:
            wider = f"*{layer.match.strip('*')}*"
            hint = f" Did you mean {wider!r}?" if fnmatch.filter(tied, wider) else ""
            raise InputError(
                f"The layer {layer.match!r} matches no weight of {model}. A pattern must fit a "
                f"whole name, such as {listing(tied, 3)}; * stands for any text.{hint}"
            )
        if all(name in chosen for name in matched):
            notices.append(
                f"The layer {layer.match!r} has no effect: earlier ones match all that it does."
            )
        else:
            own = [name for name in matched if name not in chosen]
            notices.append(
                f"The layer {layer.match!r} sets {layer.describe()} for {listing(own, 3)}."
            )
        chosen = dict.fromkeys(matched, layer) | chosen
    return chosen, notices

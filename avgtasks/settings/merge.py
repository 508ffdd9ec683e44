"""The settings of a merge, checked once for the command, the function and the recipe."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.settings.options import Weighting, normalised, parse_weights, shares


@dataclass(frozen=True)
class Method:
    """What a merge method takes. Its arithmetic is in the file of its name in engine/methods/."""

    # The default of each of `scale`, `density` and `seed` that it takes.
    defaults: Mapping[str, float] = field(default_factory=dict)
    takes_weights: bool = True
    takes_negative_weights: bool = False
    needs_base: bool = True
    # Whether the update grows with the number of inputs.
    sums: bool = False
    # Whether it reads each tensor for statistics, before the pass that merges it.
    needs_statistics: bool = False
    fewest_inputs: int = 1
    most_inputs: float = math.inf

    def takes(self, parameter: str) -> bool:
        """Whether `weights`, `scale`, `density` or `seed` has an effect."""
        return self.takes_weights if parameter == "weights" else parameter in self.defaults


_DARE_DEFAULTS = {"scale": 1.0, "density": 0.2, "seed": 0}
METHODS = {
    "mean": Method({"scale": 1.0}, needs_base=False),
    "task_arithmetic": Method({"scale": 1.0}, takes_negative_weights=True, sums=True),
    "ties": Method({"scale": 1.0, "density": 0.2}, needs_statistics=True),
    "dare_linear": Method(_DARE_DEFAULTS, takes_negative_weights=True, sums=True),
    "dare_ties": Method(_DARE_DEFAULTS, sums=True),
    "slerp": Method({"scale": 0.5}, takes_weights=False, needs_statistics=True, most_inputs=1),
    "model_stock": Method(takes_weights=False, needs_statistics=True, fewest_inputs=2),
}


@dataclass(frozen=True)
class Layer:
    """Other settings for the tensors whose names fit a glob. None keeps the merge's own."""

    match: str
    # A scheme, or a number for each input. A list or "1,2" becomes a tuple.
    weights: Weighting | None = None
    scale: float | None = None
    density: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.match, str) and self.match):
            raise InputError(f"A layer's match is {self.match!r}; use a pattern like 'head.*'.")
        if (self.weights, self.scale, self.density) == (None, None, None):
            raise InputError(
                f"The layer {self.match!r} sets nothing. Give it weights, scale or density."
            )
        if self.weights is not None:
            try:
                object.__setattr__(self, "weights", parse_weights(self.weights))
            except InputError as error:
                raise InputError(f"In the layer {self.match!r}, {error}") from None
        _check_numbers(self, _where(self))

    def describe(self) -> str:
        """Return what it sets, as in "weights 1,2 and scale 0.5"."""
        weights = self.weights
        if isinstance(weights, tuple):
            weights = ",".join(f"{weight:g}" for weight in weights) + " (oldest first)"
        given = {"weights": weights, "scale": self.scale, "density": self.density}
        return " and ".join(f"{name} {value}" for name, value in given.items() if value is not None)


def layers_of(given: Iterable[Mapping[str, Any]]) -> tuple[Layer, ...]:
    """Return the layers that a list of dicts describes, or raise if it is malformed."""
    example = '[{"match": "head.*", "scale": 1}]'
    is_list = isinstance(given, list | tuple)
    if not (is_list and all(isinstance(item, Mapping) and "match" in item for item in given)):
        raise InputError(f"layers is {given!r:.80}; give a list such as {example}.")
    known = [each.name for each in fields(Layer)]
    if unknown := [key for item in given for key in item if key not in known]:
        hint = suggestion(str(unknown[0]), known) or f" Its keys are {listing(known)}."
        raise InputError(f"A layer has no key {unknown[0]!r}.{hint}")
    return tuple(Layer(**item) for item in given)


@dataclass(frozen=True)
class Merge:
    """A method and its parameters. None stands for the method's default."""

    method: str = "mean"
    scale: float | None = None
    density: float | None = None
    seed: int | None = None
    # The first one that matches a tensor applies.
    layers: tuple[Layer, ...] = ()

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(
                f"method is {self.method!r}; use one of {listing(METHODS)}."
                + suggestion(str(self.method), METHODS)
            )
        object.__setattr__(self, "layers", tuple(self.layers))
        _check_numbers(self, "")
        if self.seed is not None:
            if isinstance(self.seed, bool) or not isinstance(self.seed, numbers.Integral):
                raise InputError(f"seed is {self.seed!r}; use a whole number.")
            object.__setattr__(self, "seed", int(self.seed))
        for settings in self._all_settings():
            for parameter in ("weights", "scale", "density", "seed"):
                if getattr(settings, parameter, None) is not None:
                    self._require_taken(parameter, _where(settings))
        for layer in self.layers:
            self._check_weights(layer.weights or "uniform", _where(layer))

    @classmethod
    def of(
        cls,
        method: str | None,
        scale: float | None,
        density: float | None,
        seed: int | None,
        layers: tuple[Layer, ...],
        *,
        search: str,
    ) -> "Merge":
        """Return the merge that a user's settings describe.

        If they name no method, an `auto` search starts from one that takes the given parameters.
        """
        if method is None and search == "auto":
            densities = [density, *(layer.density for layer in layers)]
            if seed is not None:
                method = "dare_ties"
            elif any(each is not None for each in densities):
                method = "ties"
        return cls(method or "mean", scale, density, seed, layers)

    def value(self, parameter: str, layer: Layer | None = None) -> float | None:
        """Return the `scale`, `density` or `seed` in effect; None if the method lacks it."""
        given = (getattr(settings, parameter, None) for settings in (layer, self))
        default = METHODS[self.method].defaults.get(parameter)
        return next((value for value in given if value is not None), default)

    @property
    def is_plain(self) -> bool:
        """Whether the result is the inputs' weighted mean, with or without a base."""
        return self.method == "mean" and self.value("scale") == 1 and not self.layers

    @property
    def numbered_layers(self) -> list[tuple[float, ...]]:
        """The weights of those layers that give a number for each input."""
        return [layer.weights for layer in self.layers if isinstance(layer.weights, tuple)]

    def canonical(self) -> "Merge":
        """Return the one form that equal merges share: `PLAIN`, or every default filled in."""
        if self.is_plain:
            return PLAIN
        values: dict[str, Any] = {name: self.value(name) for name in METHODS[self.method].defaults}
        return replace(self, **values)

    def with_value(self, parameter: str, value: float) -> "Merge":
        """Return the canonical merge with another `scale` or `density`."""
        changed: dict[str, Any] = {parameter: value}
        return replace(self, **changed).canonical()

    def reordered(self, reorder: Callable[[Weighting], Weighting]) -> "Merge":
        """Return the merge with each layer's weights passed through a function."""
        layers = [
            replace(layer, weights=reorder(layer.weights)) if layer.weights else layer
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))

    def describe(self) -> str:
        """Return the method and its parameters, as in "ties, scale 1.2, density 0.2"."""
        parts = [self.method]
        for name in METHODS[self.method].defaults:
            value = self.value(name)
            # `g` would round a long seed.
            parts.append(f"{name} {value}" if name == "seed" else f"{name} {value:g}")
        return ", ".join(parts)

    def check(
        self, *, has_base: bool, weights: Weighting = "uniform", searches: bool = False
    ) -> None:
        """Raise if the merge needs a base and has none, or conflicts with the weights or search."""
        if searches and (weighted := [layer for layer in self.layers if layer.weights]):
            raise InputError(
                f"A search chooses the weights. Remove those{_where(weighted[0])}, or the search."
            )
        if not has_base:
            remedy = "Give the model that the inputs were fine-tuned from with --base"
            if METHODS[self.method].needs_base:
                raise InputError(
                    f"The method {self.method} needs a base. {remedy} (in a recipe, average.base)."
                )
            for settings in self._all_settings():
                if settings.scale is not None:
                    raise InputError(
                        f"scale{_where(settings)} has no effect without a base. {remedy} (in a "
                        "recipe, average.base), or leave scale out."
                    )
        if weights != "uniform":
            self._require_taken("weights", "")
        self._check_weights(weights, "")

    def check_count(self, count: int) -> None:
        """Raise unless the method, and each layer's weights, suit this many inputs."""
        method = METHODS[self.method]
        if count < method.fewest_inputs:
            raise InputError(
                f"The method {self.method} needs at least {method.fewest_inputs} inputs besides "
                f"the base, and got {count}. Add a fine-tune, or use the method mean."
            )
        if count > method.most_inputs:
            raise InputError(
                f"The method {self.method} takes {method.most_inputs} input besides the base, and "
                f"got {count}. Choose one, or use the method mean."
            )
        for layer in self.layers:
            if isinstance(layer.weights, tuple) and len(layer.weights) != count:
                raise InputError(
                    f"There are {len(layer.weights)} weights{_where(layer)} for {count} "
                    "checkpoints. Give one weight for each checkpoint."
                )

    def shares(self, weighting: Weighting, count: int) -> tuple[float, ...]:
        """Return each input's weight, oldest first, as this method uses it.

        Explicit numbers stay as they are. For every method but `mean`, a scheme such as "linear" is
        scaled to sum to `count`, as "uniform" does. It then shifts weight between the inputs, and
        leaves the size of the update to `scale`.
        """
        found = shares(weighting, count)
        if isinstance(weighting, tuple) or self.method == "mean":
            return found
        total = math.fsum(found)
        return tuple(share * count / total for share in found)

    def amounts(self, weighting: Weighting, count: int) -> tuple[float, ...]:
        """Return the weights as records and reports show them. A mean's sum to 1."""
        found = self.shares(weighting, count)
        return normalised(found) if self.method == "mean" else found

    def _all_settings(self) -> "list[Merge | Layer]":
        return [self, *self.layers]

    def _require_taken(self, parameter: str, where: str) -> None:
        """Raise if the method would ignore a parameter that was given."""
        if not METHODS[self.method].takes(parameter):
            others = [name for name, method in METHODS.items() if method.takes(parameter)]
            raise InputError(
                f"The method {self.method} ignores {parameter}{where}. Leave it out, or use one "
                f"of {listing(others)}."
            )

    def _check_weights(self, weights: Weighting, where: str) -> None:
        is_negative = isinstance(weights, tuple) and any(weight < 0 for weight in weights)
        if is_negative and not METHODS[self.method].takes_negative_weights:
            others = [name for name, method in METHODS.items() if method.takes_negative_weights]
            raise InputError(
                f"The method {self.method} takes no negative weights{where}. To subtract a "
                f"fine-tune, use one of {listing(others)}, with a base."
            )


def _where(settings: Layer | Merge) -> str:
    """Return the words of a message that say in which layer a parameter was given, if any."""
    return f" in the layer {settings.match!r}" if isinstance(settings, Layer) else ""


def _check_numbers(settings: Layer | Merge, where: str) -> None:
    """Check `scale` and `density`, and make them floats, so that 1 and 1.0 are one setting."""
    wanted = {"scale": "a finite number", "density": "the share to keep, above 0 and at most 1"}
    for parameter, remedy in wanted.items():
        if (value := getattr(settings, parameter)) is None:
            continue
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        is_finite = is_number and math.isfinite(value)
        is_in_range = is_finite and (parameter == "scale" or 0 < value <= 1)
        if not is_in_range:
            raise InputError(f"{parameter}{where} is {value!r}; use {remedy}.")
        object.__setattr__(settings, parameter, float(value))


# The weighted mean of the inputs.
PLAIN = Merge()

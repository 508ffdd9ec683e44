"""Numbers that may be dates, in the forms that one name alone does not give away."""

from collections.abc import Sequence
from datetime import datetime

_CLOCKS = (" %H%M", " %H%M%S")
_LARGEST_UNIT_FIRST = ("%Y %m", *(day + clock for day in ("%y%m%d", "%m%d") for clock in _CLOCKS))
_OTHER_FORMS = (
    *(day + clock for day in ("%d%m%Y", "%m%d%Y") for clock in ("", *_CLOCKS)),
    *(day + clock for day in ("%d%m%y", "%m%d%y") for clock in _CLOCKS),
)
_HALF_A_YEAR = 183


def are_dates_in_order(texts: Sequence[str]) -> bool | None:
    """Whether texts such as `241231 0900`, once sorted, are in the order of time.

    None if they are no dates. Of several ways to read them, the one that spans least time counts,
    since a training seldom takes years.
    """
    forms = (*_LARGEST_UNIT_FIRST, *_OTHER_FORMS)
    readings = [dates for form in forms if (dates := _read(sorted(texts), form))]
    if not readings:
        return None
    dates = min(readings, key=lambda dates: max(dates) - min(dates))
    return dates == sorted(dates)


def _read(texts: Sequence[str], form: str) -> list[datetime]:
    """The dates, if every text has exactly this form."""
    has_year = "%y" in form.lower()
    year, form = ("", form) if has_year else ("2000 ", f"%Y {form}")
    try:
        dates = [datetime.strptime(year + text, form) for text in texts]
    except ValueError:
        return []
    is_exact = [date.strftime(form) for date in dates] == [year + text for text in texts]
    is_plausible = all(2000 <= date.year < 2050 for date in dates)
    may_wrap = not has_year and (max(dates) - min(dates)).days > _HALF_A_YEAR
    return dates if is_exact and is_plausible and not may_wrap else []

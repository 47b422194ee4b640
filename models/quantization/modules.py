"""Matches a module's name against the lists by which quantisers say what they target or leave alone."""

import fnmatch
import re
from collections.abc import Iterable
from itertools import combinations


class ModuleList:
    """An entry is some consecutive steps of a module's name, a shell pattern, or `re:` and an expression."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                own = _within_model(entry)  # A module that matches brings those within it.
                self._patterns += (re.compile(r"(?:model\.)?" + fnmatch.translate(each)) for each in (own, f"{own}.*"))
            else:
                self._names.add(_within_model(entry))

    def __contains__(self, module: str) -> bool:
        steps = _within_model(module).split(".")
        runs = (".".join(steps[start:stop]) for start, stop in combinations(range(len(steps) + 1), 2))
        return not self._names.isdisjoint(runs) or any(each.match(module) for each in self._patterns)


def _within_model(name: str) -> str:
    return name.replace("language_model.", "").removeprefix("model.").removeprefix("backbone.")

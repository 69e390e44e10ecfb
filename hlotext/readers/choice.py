"""Picks one of several modules by the word that the user gave."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hlotext.ir.errors import HloError


class Label(NamedTuple):
    number: int
    """XLA's in a dump folder; otherwise it counts from 1."""
    name: str
    detail: str = ""


def choose(labels: Sequence[Label], word: str | None, owner: str) -> int:
    """The index of the module with that name, with that number, or with that in its name."""
    matching = list(range(len(labels)))
    if word is not None:
        numbered = re.fullmatch(r"(?:module_)?([0-9]{1,18})(?:\.(.+))?", word)
        key = (int(numbered[1]), numbered[2]) if numbered else None
        matching = (
            [n for n in matching if labels[n].name == word]
            or [n for n in matching if key in ((labels[n].number, None), labels[n][:2])]
            or [n for n in matching if word in labels[n].name and not word.isdigit()]
        )
    if len(matching) == 1:
        return matching[0]
    if word is None:
        problem = f"{owner} holds {len(labels)} modules"
    else:
        problem = f"{owner} holds {len(matching) or 'no'} modules that fit {word!r}"
    listed = [labels[n] for n in matching] or labels
    width = max(len(label.name) for label in listed)
    lines = [f"{x.number:>6}  {x.name:{width}}  {x.detail}".rstrip() for x in listed]
    raise HloError("\n".join([f"{problem}; pick one with --module NAME or NUMBER:", *lines]))

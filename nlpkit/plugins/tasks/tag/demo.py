"""Synthetic announcements with their companies, places, dates and amounts tagged."""

import random
from string import Formatter

from nlpkit.core.task import Row
from nlpkit.plugins.tasks.ernie_gen.demo import FORMS, draw_values

_KINDS = {"company": "ORG", "other": "ORG", "city": "LOC", "date": "DATE", "amount": "MONEY"}


def rows(count: int = 800) -> list[Row]:
    rng = random.Random(0)
    made: dict[str, str] = {}
    while len(made) < count:
        values, text, tags = draw_values(rng), "", []
        form = rng.choice(rng.choice(FORMS)).replace("{project}", "{city}的项目")
        for literal, field, _, _ in Formatter().parse(form):
            value, kind = values.get(field or "", ""), _KINDS.get(field or "")
            text += literal + value
            tags += ["O"] * len(literal)
            tags += [f"{'I' if n else 'B'}-{kind}" if kind else "O" for n in range(len(value))]
        made[text] = " ".join(tags)
    return list(made.items())

"""All the other attacks' scores as the features of one classifier.

The idea is CDI's (Dubinski et al., arXiv 2411.12858): each score is weak in its own way.
"""

from collections.abc import Sequence

from cia_cli.plugin import Options
from cia_cli.t2i import Context, Evidence, Query


def attack(context: Context, queries: Sequence[Query], options: Options) -> list[Evidence]:
    return [
        Evidence(0, {name: [found.score] for name, found in query.evidence.items()})
        for query in queries
    ]

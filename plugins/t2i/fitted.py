"""The attacks whose features a logistic regression is fitted on."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.plugin import Options
from cia_cli.t2i import Context, Evidence, Query, generate

from . import CaptionOptions

_ALL = ("embedding", "embedding-distance", "caption-distance")
_THUMBNAIL = 16


def caption(context: Context, queries: Sequence[Query], options: CaptionOptions) -> list[Evidence]:
    """The caption attacks (Wu et al., arXiv 2210.00968), the baseline of ti-ga's paper.

    One picture is generated from the query's caption. A member's is better, closer to the query
    and more faithful to the caption, and a classifier learns that from the chosen features.

    Departures: a distance is one number, the classifier is a logistic regression, and where there
    are no members to fit it on, the score is the embedder's cosine to the query.
    """
    target, embedder = context.target, context.embedder
    pixels = torch.stack([query.pixels for query in queries])
    captions = [query.caption for query in queries]
    noise = target.noise(1, context.seed, "caption")
    generated = generate(target, captions, noise, options.sampling_steps)[:, 0]
    embedded = embedder.pictures(generated)
    cosines = (embedded * embedder.pictures(pixels)).sum(dim=1)
    recipes: dict[str, Callable[[], torch.Tensor]] = {
        "pixels": lambda: adaptive_avg_pool2d(generated, _THUMBNAIL),
        "embedding": lambda: embedded,
        "pixel-distance": lambda: (generated - pixels).square().flatten(1).mean(dim=1),
        "embedding-distance": lambda: 1 - cosines,
        "caption-distance": lambda: 1 - (embedded * embedder.texts(captions)).sum(dim=1),
    }
    chosen = _ALL if options.features == "all" else (options.features,)
    features = {name: recipes[name]() for name in chosen}
    return [
        Evidence(
            float(cosines[row]),
            {name: values[row].flatten().tolist() for name, values in features.items()},
            generations=generated[row : row + 1],
        )
        for row in range(len(queries))
    ]


def combined(context: Context, queries: Sequence[Query], options: Options) -> list[Evidence]:
    """All the other attacks' scores as the features of one classifier.

    The idea is CDI's (Dubinski et al., arXiv 2411.12858): each score is weak in its own way.
    """
    scores = ({name: [one.score] for name, one in query.evidence.items()} for query in queries)
    return [Evidence(0, features) for features in scores]


def fit(
    members: Sequence[Evidence], non_members: Sequence[Evidence], options: Options
) -> Callable[[Evidence], float]:
    """The fitted function gives the log-odds of membership."""
    names = sorted(members[0].features)
    widths = [len(members[0].features[name]) for name in names]
    # Each named feature weighs the same, or an embedding would drown a distance.
    weights = np.repeat(1 / np.sqrt(widths), widths)

    def table(evidence: Sequence[Evidence]) -> np.ndarray:
        return np.array([np.concatenate([e.features[name] for name in names]) for e in evidence])

    known = table([*members, *non_members])
    scaler = StandardScaler().fit(known)
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    model.fit(weights * scaler.transform(known), [1] * len(members) + [0] * len(non_members))
    return lambda one: float(model.decision_function(weights * scaler.transform(table([one])))[0])

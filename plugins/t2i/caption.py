"""The caption attacks (Wu et al., arXiv 2210.00968), which ti-ga's paper takes as its baseline.

One picture is generated from the query's caption. A member's is better, closer to the query and
more faithful to the caption, and a classifier learns that from the chosen features.

Departures: a distance is one number, the classifier is a logistic regression, and where there are
no members to fit it on, the score is the embedder's cosine to the query.
"""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import adaptive_avg_pool2d

from cia_cli.t2i import Context, Evidence, Query, generate

from . import CaptionOptions

_ALL = ("embedding", "embedding-distance", "caption-distance")
_THUMBNAIL = 16


def attack(context: Context, queries: Sequence[Query], options: CaptionOptions) -> list[Evidence]:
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

"""Textual inversion, then a genetic search for the token that best reproduces the query.

From "Membership Inference Attack against Text-to-Image Model Based on Generating Adversarial
Prompt Using Textual Inversion". A model can be led back to a picture that it trained on.

Departures: the best tokens so far are the parents, unless `setting` is `paper`. The inverted
token's own pictures are generated and counted. Every candidate starts from the same n noises, so
that fitness compares tokens and not luck. The verdict is a p-value; the paper's is `paper-rule`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from cia_cli.t2i import Context, Evidence, Query, Status, generate, invert

from . import TiGaOptions
from .genetic import Search
from .measures import Values, measure, statistics

_SHOWN = 4


def attack(context: Context, queries: Sequence[Query], options: TiGaOptions) -> list[Evidence]:
    target, embedder = context.target, context.embedder
    pixels = torch.stack([query.pixels for query in queries])
    steps = options.inversion_steps
    inversion = invert(target, pixels, steps, options.learning_rate, context.seed)
    for step, (tokens, losses) in enumerate(inversion, start=1):  # noqa: B007
        context.report(Status("Inversion step", step, steps, "loss", losses))

    trials = [
        _Trial(query, vector, Search(options, np.random.default_rng(context.seed)))
        for query, vector in zip(pixels, embedder.pictures(pixels), strict=True)
    ]
    noises = target.noise(options.images, context.seed, "ti-ga")
    candidates = tokens[:, None]
    for iteration in range(options.iterations + 1):
        if iteration:
            candidates = tokens.new_tensor(np.stack([trial.search.breed() for trial in trials]))
        pictures = generate(target, candidates.flatten(0, 1), noises, options.sampling_steps)
        pictures = torch.unflatten(pictures, 0, candidates.shape[:2])
        for trial, own, generated in zip(trials, candidates, pictures, strict=True):
            trial.record(own, generated, embedder.pictures(generated))
        fitness = torch.tensor([trial.fitness for trial in trials])
        best = torch.stack([max(trial.closest, key=_cosine)[1] for trial in trials])
        context.report(
            Status("Generation", iteration, options.iterations, "fitness", fitness, best)
        )
    return [trial.evidence(options) for trial in trials]


@dataclass
class _Trial:
    """The search for one query, and what it has generated."""

    query: torch.Tensor
    vector: torch.Tensor
    search: Search
    fitness: float = -1
    iterations: list[Values] = field(default_factory=list)
    closest: list[tuple[float, torch.Tensor]] = field(default_factory=list)

    def record(self, tokens: torch.Tensor, pictures: torch.Tensor, vectors: torch.Tensor) -> None:
        cosines = vectors @ self.vector
        fitness = cosines.mean(dim=1).tolist()
        self.search.select(tokens.cpu().numpy(), fitness)
        self.fitness = max(self.fitness, *fitness)
        self.iterations.append(measure(self.query, self.vector, pictures, vectors))
        # The best picture from each starting noise: one noise's pictures all look alike.
        top, which = cosines.max(dim=0)
        new = [(float(top[n]), pictures[which[n], n].clone()) for n in range(len(top))]
        self.closest = [
            max(pair, key=_cosine) for pair in zip(new, self.closest or new, strict=True)
        ]

    def evidence(self, options: TiGaOptions) -> Evidence:
        features = statistics(self.iterations)
        chosen = f"{options.pairs}.{options.measure}.{options.statistic}.{options.scope}"
        shown = sorted(self.closest, key=_cosine, reverse=True)[:_SHOWN]
        pictures = torch.stack([picture for _, picture in shown])
        return Evidence(max(features[chosen]), features, pictures, torch.tensor(self.search.best))


def _cosine(entry: tuple[float, torch.Tensor]) -> float:
    return entry[0]

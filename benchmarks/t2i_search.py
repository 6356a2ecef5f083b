"""ti-ga's genetic search against random search, on a synthetic fitness at equal evaluations.

The fitness is the cosine to a hidden vector, and each search starts from a noisy copy of it.

    python benchmarks/t2i_search.py
"""

import numpy as np

from cia_plugins.t2i import TiGaOptions
from cia_plugins.t2i.genetic import MUTATIONS, Genes, Search

WIDTH, ITERATIONS, CANDIDATES, SEEDS = 64, 30, 8, 200
SEARCHES = ("elitist", "paper", "random mutations", "random draws", "none")


def best_fitness(search: str, seed: int) -> float:
    rng = np.random.default_rng(seed)
    hidden, error = rng.normal(size=(2, WIDTH)).astype(np.float32)
    start = hidden + error
    evaluated: list[float] = []

    def fitness(candidates: Genes) -> list[float]:
        cosines = candidates @ hidden / np.linalg.norm(candidates, axis=1) / np.linalg.norm(hidden)
        evaluated.extend(cosines.tolist())
        return evaluated[-len(candidates) :]

    first = fitness(start[None])
    if search in ("elitist", "paper"):
        options = TiGaOptions.model_validate({"setting": search, "candidates": CANDIDATES})
        genetic = Search(options, rng)
        genetic.select(start[None], first)
        for _ in range(ITERATIONS):
            children = genetic.breed()
            genetic.select(children, fitness(children))
    elif search == "random mutations":
        mutants = np.tile(start, (ITERATIONS * CANDIDATES, 1))
        for mutant in mutants:
            MUTATIONS[rng.integers(len(MUTATIONS))](mutant, rng)
        fitness(mutants)
    elif search == "random draws":
        # Around the start, at every scale from a hundredth of its size to all of it.
        scales = np.geomspace(0.01, 1, ITERATIONS * CANDIDATES)[:, None] * start.std()
        fitness(start + scales * rng.normal(size=(len(scales), WIDTH)))
    assert search == "none" or len(evaluated) == 1 + ITERATIONS * CANDIDATES
    return max(evaluated)


def main() -> None:
    best = {name: np.array([best_fitness(name, s) for s in range(SEEDS)]) for name in SEARCHES}
    print(f"{1 + ITERATIONS * CANDIDATES} evaluations, {SEEDS} seeds")
    for name, values in best.items():
        reach = 1.96 * values.std(ddof=1) / np.sqrt(SEEDS)
        losses = (best["elitist"] > values).sum()
        print(f"{name:17} {values.mean():.3f} +- {reach:.3f}  elitist is better in {losses}")


if __name__ == "__main__":
    main()

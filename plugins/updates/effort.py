"""How hard `trajectory` looks: it goes on while it finds too few of the members that it knows."""

from dataclasses import replace

from .evidence import ClientScores
from .search import Look, RoundSearch
from .views import guessed_views, mirrored, views_of

# The first suits the optimiser. The others are for defences, and for a recipe that was misstated.
_METRICS = {
    "sgd": ("pooled", "banded", "scaled", "pooled-adam"),
    "adam": ("pooled-adam", "banded-adam", "scaled-adam", "pooled"),
    "adapter, sgd": ("own", "pooled", "banded", "own-adam"),
    "adapter, adam": ("own-half-adam", "pooled", "banded", "own"),
}
# Of the trained entries, in the largest tensors. Defences spare the small ones more.
_FIRST_SHARE, _SECOND_SHARE = 0.9, 0.95
# Of the known members, at 1% of the null. On a large model that trained plainly, half will do.
_ENOUGH_IF_DEAR, _ENOUGH = 0.5, 0.9
# In multiplications for one record.
_LARGE = 2**22
# Views times updates, for each record and tensor. They are all in memory at once.
_MOST_MATCHES, _FEWEST_VIEWS, _VIEWS_IF_DEFENDED = 1000, 8, 32
# In standard errors, and as a share of what the records themselves show.
_CLEAR, _MIRRORED_SHARE = 3, 0.5


def searched(search: RoundSearch) -> tuple[list[Look], ClientScores]:
    """The looks that it took, and the evidence of them all."""
    context, own = search.context, search.own
    recipe, is_adapted = context.recipe, context.signals.is_adapted
    optimiser = "sgd" if recipe.options.optimiser == "sgd" else "adam"
    likely, *others = _METRICS[f"adapter, {optimiser}" if is_adapted else optimiser]
    share, wider = (1, 1) if is_adapted else (_FIRST_SHARE, _SECOND_SHARE)
    survey = context.signals.survey(search.sightings[0].round.start(), own)
    updates = max(len(seen.ends) for seen in search.sightings)
    affordable = min(survey.affordable_views, max(_MOST_MATCHES // updates, _FEWEST_VIEWS))
    most, is_large = search.options.views or affordable, survey.multiplications > _LARGE
    is_noisy = recipe.defences.may_add_noise
    is_dear = recipe.declared and not recipe.defences.uses and (is_adapted or is_large)
    closest = Look([likely], share, views_of(recipe, own, most), halfway=True, deflated=True)
    # Other attacks share the gradients at each round's start, but not an adapter's or a view's.
    is_shared = not (is_adapted or closest.views)
    looks = [closest._replace(halfway=False, deflated=False) if is_shared else closest]
    evidence = search.evidence(looks[0])

    def falls_short() -> bool:
        return search.found(evidence) < (_ENOUGH_IF_DEAR if is_dear else _ENOUGH)

    def add(look: Look) -> None:
        nonlocal evidence
        looks.append(look)
        evidence += search.evidence(look)

    if falls_short():
        # Under a defence, one of these is the metric that suits, and needs the views too.
        some = views_of(recipe, own, min(most, _VIEWS_IF_DEFENDED) if is_noisy else 1)
        add(Look(others, wider, some, is_adapted, deflated=not (is_dear or is_noisy)))
    # Where noise hides the members altogether, the other records are not what is in the way.
    if is_shared and falls_short() and (not is_noisy or search.separation(evidence) > _CLEAR):
        add(closest)
    if not recipe.declared and own.stored.ndim == 4 and falls_short():
        # A known member's mirror image shows as the member does only if the clients augment.
        trial, either = replace(search, sought=search.sought[:0]), [likely, others[-1]]
        shown = trial.evidence(Look(either, share, {"mirrored": mirrored}, is_adapted, False))
        if trial.separation(shown) > max(_CLEAR, _MIRRORED_SHARE * search.separation(evidence)):
            add(closest._replace(metrics=either, views=guessed_views(recipe, own, most)))
    return looks, evidence

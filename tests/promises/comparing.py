"""Compares a document that a release stored with the one that today's code gives."""

# Prose, times, what depends on the machine, and lists that grow with each new plugin.
NOT_FIGURES = {
    *("warnings", "reason", "summary", "paper", "description", "columns"),
    *("created", "seconds", "seconds_per_image", "versions", "hardware", "model_fingerprint"),
    *("skipped", "not_applicable"),
}
# CHANGELOG.md says what a new audit has in their place.
REPLACED = {
    *("unfit_to_judge", "has_batch_norm", "augmented", "copied_share", "gap"),
    *("all_rounds_stored", "all_updates_stored"),
}
# They follow from the figures, by a test that has become stricter.
JUDGED = {"verdict", "shown_by"}


def shape(value):
    """The keys of a document, nested as they are, down to the JSON type of each value."""
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    if isinstance(value, list):
        merged = None
        for each in value:
            merged = merge(merged, shape(each))
        return [merged]
    kinds = {type(None): None, bool: "boolean", str: "string"}
    return kinds.get(type(value), "number")


def merge(one, other):
    if isinstance(one, dict) and isinstance(other, dict):
        return {key: merge(one.get(key), other.get(key)) for key in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return [merge(one[0], other[0])]
    return other if one is None else one


def lost(before, now, path=""):
    """The paths in one shape that another lacks or gives a new type. Null fits any shape."""
    if before is None or now is None:
        return []
    if isinstance(before, dict) and isinstance(now, dict):
        missing = [f"{path}.{key}" for key in before if key not in {*now, *REPLACED}]
        within = (lost(before[key], now[key], f"{path}.{key}") for key in before if key in now)
        return missing + [each for paths in within for each in paths]
    if isinstance(before, list) and isinstance(now, list):
        return lost(before[0], now[0], f"{path}[]")
    return [] if before == now else [path]


def leaves(value, without=(), path=""):
    """Each value by its path. A figure stays whole with its interval, and a list has its length."""
    if isinstance(value, dict) and value.keys() >= {"value", "low", "high"}:
        return {path: [value["value"], value["low"], value["high"]]}
    if isinstance(value, dict):
        found, parts = {}, {f"{path}.{k}": each for k, each in value.items() if k not in without}
    elif isinstance(value, list):
        found, parts = {f"{path}#": len(value)}, {f"{path}[{n}]": v for n, v in enumerate(value)}
    else:
        return {path: value}
    for inner, each in parts.items():
        found |= leaves(each, without, inner)
    return found


def figures(document):
    # A curve's points shift in number and place when two scores swap.
    return leaves(document, {*NOT_FIGURES, *REPLACED, *JUDGED, "roc"})


def moved(stored, now, slack=None):
    """The figures that differ, each as (stored, now). Without `slack`, to the last digit."""
    return {
        path: (value, now.get(path, "missing"))
        for path, value in stored.items()
        if path not in now or not _is_near(path, value, now[path], slack)
    }


def _is_near(path, stored, now, slack):
    if slack is None or stored is None or now is None:
        return stored == now
    key = path.rpartition(".")[2]
    if isinstance(stored, list):
        # One record moves a figure by a small part of its interval, whatever the sample's size.
        room = slack + (stored[2] - stored[1]) / (20 if key == "auc" else 5)
        return all(abs(a - b) <= room for a, b in zip(stored, now, strict=True))
    if key in ("true_positives", "false_positives"):
        return abs(stored - now) <= 2 + 100 * slack
    if isinstance(stored, float):
        room = 0.1 if key in ("empirical_epsilon", "strength") else slack
        return abs(stored - now) <= room * max(1, abs(stored))
    return stored == now

"""A whole membership attack. Install its folder with pip, or give this file to --plugin."""

from cia_cli.plugin import MembershipAttack, Options, hookimpl


class ConfidenceOptions(Options):
    temperature: float = 1.0


def score(context, candidates, options):
    # Imported here, since every listing of the plugins imports this module.
    from scipy.special import log_softmax

    logits = context.signals.logits(context.view.final_model(), candidates)
    return log_softmax(logits / options.temperature, axis=1).max(axis=1)


@hookimpl
def register_attacks():
    return [
        MembershipAttack(
            name="confidence",
            version="1",
            summary="Takes a confident answer for a member.",
            paper="Salem et al., arXiv 1806.01246",
            code=score,
            options=ConfidenceOptions,
        )
    ]

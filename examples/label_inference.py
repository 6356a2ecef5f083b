"""A new kind of attack in one file: given a record's input, what was its label?

    cia attack custom --method highest-output --plugin examples/label_inference.py

With that --plugin, `cia audit` runs it too, and counts it in the verdict.
"""

from dataclasses import dataclass, replace

import torch

from cia_cli.plugin import Kind, NotApplicableError, Spec, hookimpl, share


@dataclass(frozen=True, kw_only=True)
class LabelAttack(Spec):
    """`code(context, candidates, options)` gives each record's class. Their labels are blank."""

    kind = "label"


class LabelInference(Kind):
    spec = LabelAttack

    def require(self, case, spec):
        if case.task.labels != "class":
            raise NotApplicableError("The labels are not classes.", "Use it on a classifier.")

    def call(self, case, spec):
        records = case.records("evaluate")
        return case.attack(spec, replace(records, labels=torch.zeros_like(records.labels)))

    def judge(self, case, spec, answer):
        right = answer == case.records("evaluate").labels.numpy()
        member = case.is_member("evaluate")
        # What the model gets right on outsiders is what it is meant to know.
        members, others = share(right[member]), share(right[~member])
        document = self.document(
            case,
            spec,
            figures={"Right on members": members, "Right on outsiders": others},
            leak=members.low > others.high,
            finding=f"It names the label of {members.value:.0%} of the members, and of "
            f"{others.value:.0%} of outsiders.",
        )
        return [document]


def highest_output(context, candidates, options):
    return context.signals.logits(context.view.final_model(), candidates).argmax(axis=1)


@hookimpl
def register_kinds():
    return [LabelInference()]


@hookimpl
def register_attacks():
    summary = "Takes the model's answer for the label."
    return [
        LabelAttack(
            name="highest-output", version="1", summary=summary, paper="", code=highest_output
        )
    ]

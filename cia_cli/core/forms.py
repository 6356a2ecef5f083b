"""What follows from the form of a task's labels, whatever its loss is."""

from dataclasses import dataclass

from cia_cli.schema.specs import LabelForm


@dataclass(frozen=True)
class Form:
    """The traits of one form of labels. Code asks these, and does not compare the form's name."""

    one_class: bool = False
    """A record's label is the number of its one class."""
    exclusive: bool = False
    """The model chooses one of the named classes, for the record or for each of its pixels."""
    columns: bool = False
    """A record's label is a row, with a value and an output for each name."""
    yes_or_no: bool = False
    """Those values are 0 or 1, and a record may have none of the labels."""
    continuous: bool = False
    """Those values are quantities in some unit, so the outputs are no logits."""
    generates: bool = False
    """A record is a text that the model learns to write, so it is its own label."""
    masks: bool = False
    """A record's label is a map of classes that has to stay aligned with its picture."""
    costly: bool = False
    """The model answers at every position of a record, which takes much time and memory."""
    outputs: str = "classes"
    """What a message calls the outputs."""
    guessing: str = "one answer for all"
    """What a message calls the best answer that ignores the inputs."""
    hub_head: str | None = None
    """The end of the name of transformers' `AutoModelFor` class, if that is no classifier."""
    picture_network: str | None = None
    """The built-in network for pictures, if the usual ones cannot give such outputs."""


FORMS: dict[LabelForm, Form] = {
    "class": Form(one_class=True, exclusive=True, guessing="naming the commonest class"),
    "flags": Form(columns=True, yes_or_no=True, outputs="labels"),
    "numbers": Form(columns=True, continuous=True, outputs="number(s)"),
    "tokens": Form(generates=True, costly=True, hub_head="CausalLM"),
    "pixels": Form(
        exclusive=True,
        masks=True,
        costly=True,
        hub_head="SemanticSegmentation",
        picture_network="unet",
    ),
}

"""The options that several commands share, most of which stand for a setting."""

from functools import partial
from pathlib import Path

from typer import Option

from cia_cli.commands.invocation import Flag

_data = partial(Option, rich_help_panel="Data and model")
_training = partial(Option, rich_help_panel="Training")
_records = partial(Option, rich_help_panel="Your own records")

_DATA = "digits, cifar10, cifar100, mnist, fashion-mnist; CSV, Parquet, .npz, a folder; or code."
_MODEL = (
    "auto, cnn, photo-cnn, mlp, face-cnn, gru, unet; torchvision's; timm:NAME; hf:ID; or "
    "path.py:factory."
)
_TASK = (
    "classification, multi-label, regression, segmentation, language-model, encoder-decoder, "
    "masked-language-model, token-classification or path.py:name."
)

TRUST = Flag(None, "--trust", "Import the code that the run names.", bool)
# fmt: off
PROFILE = Flag(None, "--profile NAME|PATH", "Settings, or a run, to start from.", str, _training,
               shown="digits")
SOURCE = Flag("data.source", "--data NAME|PATH", _DATA, str, _data)
TRAINING = (
    SOURCE,
    Flag("data.label", "--label COLUMN", "The column of labels, or several: A,B,C.", str, _data),
    Flag("data.inputs", "--input COLUMN", "Learn from this one. Repeatable.", list[str], _data),
    Flag("data.answer", "--answer COLUMN", "What a language model learns to say to the inputs.",
         str, _data),
    Flag("task", "--task NAME|REF", _TASK, str, _data),
    Flag("model.name", "--model NAME|REF", _MODEL, str, _data),
    Flag("model.lora.rank", "--lora-rank R", "Train only an adapter of this rank.", int, _data),
    Flag("data.preprocess", "--preprocess REF", "Your function from a record to the model's input.",
         str, _data),
    Flag("federation.protocol", "--protocol NAME",
         "fedavg; sgd, with a batch a round; or central, with no federation.", str, _training),
    Flag("federation.clients", "--clients N", "The number of clients.", int, _training),
    Flag("federation.rounds", "--rounds N", "The number of rounds.", int, _training),
    Flag("training.batch_size", "--batch-size N", "The records in a batch.", int, _training),
    Flag("defence", "--defence NAME", "Train with a defence. Repeatable.", list[str], _training),
    Flag("seed", "--seed N", "Decides the split, the training, and noise that is otherwise secret.",
         int, _training),
    Flag(None, "--out DIR", "A new run's folder, or one for a run's results.", Path, _training),
    Flag(None, "--resume", "Go on with --out, or the newest unfinished run.", bool, _training),
    TRUST,
)
PROPERTY = Flag("data.property", "--property COLUMN", "A true-or-false column, or COLUMN=VALUE.")
FEDERATION = (
    *TRAINING,
    PROPERTY,
    Flag("data.client_column", "--client-column COLUMN", "Each record's client or site.",
         str, _data),
    Flag("data.group_column", "--group-column COLUMN",
         "Keep records with one value, such as a person's, together.", str, _data),
    Flag("canaries", "--canaries N|DIR", "Plant N canaries, or read those of `cia canaries`.",
         str, _training),
    Flag("data.secret", "--secret PATTERN", "A language model's canaries, as 'My PIN is ######'.",
         str, _training),
    Flag("attack.sensitive", "--sensitive COLUMN", "An audit tries to infer it. Repeatable.",
         list[str], _data),
    Flag("federation.alpha", "--alpha A", "Dirichlet alpha. Lower skews more.", float, _training),
    Flag("training.local_epochs", "--local-epochs N", "A client's epochs in a round.",
         int, _training),
)
SCENARIO = (
    PROPERTY,
    Flag("scenario.fraction", "--fraction SHARE", "Of a batch with the property, this much has it.",
         float),
    Flag("scenario.present", "--present FIRST-LAST", "The rounds that have it. Repeatable.",
         list[str]),
    Flag("scenario.active", "--active WEIGHT", "Steer the model to the property: 0 to 1.", float),
    Flag("scenario.shuffle", "--shuffle", "A control: shuffle the property's column.", bool),
)
OWN_FILES = (
    Flag(None, "--weights PATH", "Audit a safetensors or .npz file, or a fine-tune's folder.",
         Path, _records),
    Flag("model.base", "--base MODEL|FILE", "What the training began from: hf:ID, timm:NAME or a "
         "path.", str, _records),
    Flag(None, "--checkpoints DIR", "Checkpoints that are published with --weights.", Path,
         _records),
    Flag(None, "--predictions FILE", "Audit a table of any model's outputs, with a member column.",
         Path, _records),
    Flag(None, "--scores FILE.csv", "Where the p-values go.", Path, _records,
         shown="RUN/p-values.csv"),
)
OWN_RECORDS = (
    Flag("records.members", "--members PATH", "Records that trained the model.", str, _records),
    Flag("records.non_members", "--non-members PATH", "Like ones that did not.", str, _records),
    Flag("records.site", "--site NAME", "The client that holds them all.", str, _records),
    Flag("records.accuracy", "--accuracy SHARE", "What your own code gets on the non-members.",
         float, _records),
    Flag("records.unknown", "--records PATH", "Give p-values for these records.", str, _records),
)
MOVED = (
    Flag("data.source", "--data PATH", "Where the run's data is, if it has moved."),
    Flag("model.name", "--model REF", "The run's model, named again."),
    Flag("task", "--task REF", "The run's task, named again."),
    Flag("data.preprocess", "--preprocess REF", "The run's preprocessing, named again."),
    TRUST,
)

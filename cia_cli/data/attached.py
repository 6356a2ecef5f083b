"""The user's own members and non-members, and records whose membership is unknown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np
import torch

from cia_cli.base.errors import InputError, listed, unknown_name
from cia_cli.base.files import user_path
from cia_cli.base.hashing import derive_rng
from cia_cli.core.records import Records
from cia_cli.core.task import Task
from cia_cli.core.truth import NOBODY, Truth
from cia_cli.data.canaries import FILES
from cia_cli.data.dataset import Dataset
from cia_cli.data.encoding import Encoder, Encoding, input_columns
from cia_cli.data.fitting import encoder_for, labels_by_position, options_for_table
from cia_cli.data.guards import within_budget
from cia_cli.data.labels import fit_labels, label_columns, require_one_spelling
from cia_cli.data.named import locate
from cia_cli.data.people import People, groups_as_spelt
from cia_cli.data.secrets import Secrets
from cia_cli.data.split import MEMBER_ROLES, NON_MEMBER_ROLES, roles, shuffled
from cia_cli.data.table import Table, joined, read_parts
from cia_cli.data.variants import label_names
from cia_cli.schema.profile import Profile

FEWEST = {"--members": 20, "--non-members": 40}
GIVE_MORE = (
    "Give more. To pass a limit on the TPR, plan for 1,000 members and 1,000 non-members or more, "
    "as docs/limits.md explains."
)


@dataclass(frozen=True)
class Attachment:
    profile: Profile
    sides: Sequence[Table]
    """The members and the non-members."""
    outputs: tuple[str, ...] = ()
    """In a table of predictions, the columns of the models' outputs."""

    @classmethod
    def read(cls, profile: Profile) -> "Attachment":
        given = {"--members": profile.records.members, "--non-members": profile.records.non_members}
        tables = []
        for flag, source in given.items():
            if source is None:
                raise InputError(
                    f"The audit needs records that trained the model and like ones that did not, "
                    f"and {flag} is missing.",
                    "Give both: cia audit RUN --members PATH --non-members PATH.",
                )
            tables.append(table := read_side(source, flag, profile))
            if len(table) < FEWEST[flag]:
                raise InputError(
                    f"{flag} has {len(table)} records, and needs {FEWEST[flag]} or more.",
                    GIVE_MORE,
                )
        require_one_spelling(tables[0], tables[1], profile.data)
        return cls(profile, tables)

    @property
    def members(self) -> Table:
        return self.sides[0]

    @property
    def labels(self) -> Table:
        names = label_columns(self.profile.data.label, self.members.names)
        both = [side.select(names, "--label").arrow for side in self.sides]
        return joined([Table(each, "--members or --non-members") for each in both])

    def inputs(self, encode: Encoder) -> Records:
        with within_budget(self.profile.runtime):
            first, second = (Records.unlabelled(encode(table)) for table in self.sides)
        require_alike(second, first, self.sides[1].where)
        return first + second

    def encoded(self, task: Task) -> tuple[Records, Encoding]:
        """As a model that was made elsewhere takes them, with nothing scaled."""
        table, model = self.members, self.profile.model
        options = options_for_table(table, self.profile, task)
        columns = input_columns(table, options, recorded=True)
        encode = encoder_for(table, columns, options, model.name, task, True, model.saved)
        inputs, labelled = self.inputs(encode), table if task.form.generates else self.labels
        if labels := labels_by_position(labelled, options, task, encode, model):
            inputs = replace(inputs, labels=self.labelled_by(labels))
        labels = labels or fit_labels(labelled, options, task, scaled=False)
        return inputs, Encoding(tuple(columns), encode, labels)

    def labelled_by(self, labels: Callable[[Table], torch.Tensor]) -> torch.Tensor:
        with within_budget(self.profile.runtime):
            return torch.cat([labels(table) for table in self.sides])

    def dataset(
        self, inputs: Records, encoding: Encoding, task: Task, notes: Sequence[str] = ()
    ) -> Dataset:
        """`notes` replace those on which columns are the inputs."""
        options, size = self.profile.data, len(self.members)
        sites = None
        if site := self.profile.records.site:
            sites = (site,) * len(inputs)
        elif column := options.client_column:
            having = [t for t in self.sides if t is self.members or t.is_filled(column)]
            sites = tuple(name for t in having for name in t.texts(column, "--client-column"))
        dataset = Dataset(
            replace(inputs, labels=self.labelled_by(encoding.labels)),
            encoding.labels.names,
            size,
            sites,
            groups_as_spelt(self.sides, options),
            encoding=encoding,
            notes=tuple(notes or encoding.notes(self.members, options)),
            tables=tuple(self.sides) if len(encoding.columns) > 1 else (),
            task=task,
        )
        people = People.find(self.sides, options, self.outputs)
        grouped = people.grouped(self.as_dealt(dataset), lambda each: self.truth(each, ()))
        return replace(grouped, records=dataset.records)

    def as_dealt(self, dataset: Dataset) -> Dataset:
        """With the records whose content decides the roles.

        A text's format is chosen on records of some roles, so roles go by the text as it was read.
        """
        options = self.profile.data
        if not (options.format and dataset.task.form.generates):
            return dataset
        names = [*dataset.encoding.columns, *filter(None, [options.answer])]
        cells = (row for side in self.sides for row in side.select(names).arrow.to_pylist())
        hashes = torch.tensor(
            [list(blake2b(repr(r).encode(), digest_size=16).digest()) for r in cells]
        )
        return replace(dataset, records=Records(hashes, torch.zeros_like(hashes)))

    def truth(self, dataset: Dataset, clients: tuple[str, ...]) -> Truth:
        """`clients` are those of the run. A member whose client is not known has `len(clients)`."""
        dataset = self.as_dealt(dataset)
        size, rng = dataset.train_size, derive_rng(self.profile.seed, "attached")
        owner, members = np.full(len(dataset.records), NOBODY), np.arange(size)
        sites = dataset.sites[:size] if dataset.sites else ()
        clients = clients or tuple(sorted(set(sites)))
        if (site := self.profile.records.site) and site not in clients:
            raise unknown_name("client", site, clients)
        places = {client: place for place, client in enumerate(clients)}
        owner[members] = len(clients)
        if places.keys() & set(sites):
            owner[members] = [places.get(each, NOBODY) for each in sites]
            members = members[owner[members] != NOBODY]
        pools = (members, MEMBER_ROLES), (np.arange(size, len(owner)), NON_MEMBER_ROLES)
        role = roles(dataset, [(shuffled(dataset, rows, rng), shares) for rows, shares in pools])
        truth = Truth(clients, owner, role)
        needed = (truth.rows(name, member=False) for name in ("evaluate", "calibrate", "fit"))
        if min(map(len, (*needed, truth.rows("evaluate", member=True)))) < 2:
            raise InputError(
                "Too few records are left to evaluate, calibrate and fit on separately.",
                "Give more records, in more groups, from clients that took part.",
            )
        return truth


def about_sites(dataset: Dataset, truth: Truth) -> Iterator[str]:
    sites = set(dataset.sites[: dataset.train_size]) if dataset.sites else set()
    if not (strangers := sorted(sites - set(truth.clients))):
        return
    if truth.owners_known:
        yield (
            f"{len(truth.rows('unused')):,} members are left out, since no stored round has their "
            f"client: {listed(strangers)}. The run's clients are {listed(truth.clients)}."
        )
    else:
        yield (
            f"The members' clients ({listed(strangers)}) are not among the run's "
            f"({listed(truth.clients)}). Give the run's names, so that their records can be traced."
        )


def with_further(dataset: Dataset, truth: Truth, profile: Profile) -> tuple[Dataset, Truth]:
    """Adds `--records` and `--canaries`, which are scored with the others and never evaluated."""
    given = [("unknown", "--records", profile.records.unknown)] if profile.records.unknown else []
    if folder := profile.records.canaries:
        if profile.canaries:
            raise InputError("The run has canaries of its own.", "Leave out --canaries.")
        given += [(role, "--canaries", _canary_file(folder, name)) for role, name in FILES.items()]
    for name, flag, source in given:
        table = read_side(source, flag, profile)
        with within_budget(profile.runtime):
            if flag == "--canaries" and (secrets := Secrets.of(profile, dataset.task)):
                records = secrets.records(table.texts(table.names[0], flag))
            elif flag == "--records" and _lacks_label(table, dataset):
                blank = torch.zeros_like(dataset.records.labels[[0] * len(table)])
                records = replace(Records.unlabelled(dataset.encoding.inputs(table)), labels=blank)
                dataset = replace(dataset, unlabelled=True)
            else:
                records = dataset.encoding(table)
        require_alike(records, dataset.records, table.where)
        owner = np.append(truth.owner, np.full(len(records), NOBODY))
        truth = Truth(truth.clients, owner, np.append(truth.role, np.full(len(records), name)))
        dataset = replace(dataset, records=dataset.records + records)
    return dataset, truth


def _lacks_label(table: Table, dataset: Dataset) -> bool:
    """Only a single label can be searched for."""
    if len(names := label_names(dataset)) != 1:
        return False
    return names[0] not in table.names or table.column(names[0]).null_count == len(table)


def _canary_file(folder: str, name: str) -> str:
    for path in user_path(folder).glob(f"{name}.*"):
        return str(path)
    raise InputError(
        f"--canaries {folder} has no file {name}.",
        "Give the folder that `cia canaries` wrote. For a new simulated run, give a number.",
    )


def require_alike(records: Records, others: Records, where: str) -> None:
    """Joined with numbers, pictures would be taken for numbers and go unscaled."""

    def kind(name: str, tensor: torch.Tensor) -> str:
        entries = "pictures" if tensor.dtype == torch.uint8 else tensor.dtype
        return f"{name} {entries} {tuple(tensor.shape[1:])}".lstrip()

    named = ({"": each.stored, **each.fields} for each in (records, others))
    kinds = [", ".join(map(kind, each, each.values())) for each in named]
    if kinds[0] != kinds[1]:
        raise InputError(
            f"The records of {where} are {kinds[0]}, and the others are {kinds[1]}.",
            "Give records of one kind and size.",
        )


def read_side(source: str, flag: str, profile: Profile) -> Table:
    """Of a source with two parts, only the training part is members, and the test part none."""
    with within_budget(profile.runtime):
        parts = read_parts(locate(source), profile.data, flag)
    return {"--members": parts[0], "--non-members": parts[-1]}.get(flag) or joined(parts)

"""What an audit tries to recover: the columns that are named as sensitive, secrets, and text."""

from collections.abc import Iterator, Sequence

from cia_cli.core.truth import CANARIES
from cia_cli.data.variants import Variants
from cia_cli.kinds.audit.assessment import Assessment
from cia_cli.kinds.recovery.attribute import AttributeSearch
from cia_cli.kinds.recovery.extraction import extraction_document, writes_text
from cia_cli.kinds.recovery.secrets import secrets_document
from cia_cli.schema.documents.audit import AnyAttack
from cia_cli.sources.case import TrainingCase
from cia_cli.sources.run_case import RunCase


def sensitive_columns(case: TrainingCase) -> list[Variants]:
    """Refuses one that cannot be tried."""
    names = dict.fromkeys(case.profile.attack.sensitive)
    return [Variants.of(case.dataset, name) for name in names]


def recoveries(
    case: RunCase, columns: Sequence[Variants], assessments: Sequence[Assessment]
) -> Iterator[AnyAttack]:
    """Each adversary uses its strongest membership attack."""
    attackers = {each.name: each.searcher.spec for each in assessments if each.searcher}
    for variants in columns if attackers else ():
        search = AttributeSearch(case, variants)
        yield search.document(attackers, search.guesses(attackers))
    if case.profile.data.secret and all(len(case.truth.rows(role)) for role in CANARIES):
        yield secrets_document(case, attackers)
    if writes_text(case):
        yield extraction_document(case)

import pytest
import torch

from cia_cli.t2i import Evidence, Query
from cia_plugins.t2i import PaperRuleOptions, fitted, paper_rule
from cia_plugins.t2i.denoising import shortened
from cia_plugins.t2i.measures import MEASURES, measure, pixel_measures, statistics
from tests.diffusion import small


def test_generations_meet_the_query_and_their_own_siblings():
    query, pictures = small.pixels(1, seed=1)[0], small.pixels(6).unflatten(0, (2, 3))
    vectors = torch.nn.functional.normalize(pictures.flatten(2), dim=2)
    values = measure(query, vectors[0, 0], pictures, vectors)
    assert {key: len(found) for key, found in values.items()} == {
        (pairs, name): 6 for pairs in ("query", "generated") for name in MEASURES
    }
    assert values["query", "mse"][4] == pytest.approx(-(pictures[1, 1] - query).square().mean())
    assert values["query", "cosine"][0] == pytest.approx(1)
    last_pair = pixel_measures(pictures[1, 1][None], pictures[1, 2][None])
    assert values["generated", "ssim"][5] == pytest.approx(float(last_pair["ssim"]))
    assert values["generated", "cosine"][5] == pytest.approx(vectors[1, 1] @ vectors[1, 2])


def test_average_and_over_in_the_three_scopes():
    found = statistics([{("query", "cosine"): torch.tensor([0.0, 0, 3 * i])} for i in range(8)])
    assert found == {
        "pictures.total": [24],
        "pictures.iter": [3] * 8,
        "pictures.range": [18, 6],
        "query.cosine.average.total": [3.5],
        "query.cosine.average.iter": [0, 1, 2, 3, 4, 5, 6, 7],
        "query.cosine.average.range": [2.5, 6.5],
        "query.cosine.over.total": [6],
        "query.cosine.over.iter": [0, 1, 1, 1, 1, 1, 1, 1],
        "query.cosine.over.range": [5, 2],
    }


def ruled(**values):
    """What the paper's rule sees of a picture whose measures are 0 unless given."""
    iteration = {("query", name): torch.tensor(values.get(name, [0.0] * 4)) for name in MEASURES}
    query = Query(torch.empty(0), "", {"ti-ga": Evidence(0, statistics([iteration] * 2))})
    return paper_rule.paper_rule(None, [query], PaperRuleOptions())[0]


def test_the_papers_rule_flags_a_picture_that_passes_any_one_threshold():
    # Members have the higher average cosine, and more SSIMs over an average that is no higher.
    members = [ruled(cosine=[c] * 4, ssim=[1.0, 1, 1, -3]) for c in (0.5, 1.0)]
    non_members = [ruled(cosine=[0.25] * 4, ssim=[3.0, -1, -1, -1])] * 2
    past_the_limit = ruled(cosine=[-9.0] * 4)
    margin = paper_rule.fit([*members, past_the_limit], non_members, PaperRuleOptions(pictures=2))
    assert margin(ruled(cosine=[0.75] * 4)) == 0
    assert margin(ruled(cosine=[0.74] * 4)) < 0
    assert margin(ruled(ssim=[-1.0, -1, -1, -9])) >= 0
    assert margin(ruled(ssim=[9.0, 9, 8, 8], psnr=[99.0] * 4)) < 0


def test_the_papers_rule_flags_nothing_where_members_never_did_better():
    margin = paper_rule.fit([ruled()], [ruled(cosine=[1.0] * 4)], PaperRuleOptions())
    assert margin(ruled(cosine=[9.0] * 4)) < 0


def test_the_classifier_finds_one_telling_number_beside_a_wide_embedding():
    def evidence(count, shift, seed):
        rows = torch.randn(count, 501, generator=torch.Generator().manual_seed(seed))
        return [Evidence(0, {"wide": r[1:].tolist(), "one": [float(r[0]) + shift]}) for r in rows]

    score = fitted.fit(evidence(20, -4, 0), evidence(20, 0, 1), None)
    assert sum(score(one) > 0 for one in evidence(20, -4, 2)) >= 18
    assert sum(score(one) > 0 for one in evidence(20, 0, 3)) <= 2


def test_clid_cuts_a_caption_into_thirds_and_nothing():
    assert shortened("a red fox in deep snow") == ["a red", "fox in", "deep snow", ""]

"""A plugin written from the docs of 0.1.0, with every kind of spec. It checks what it gets."""

import numpy as np
import torch
from pydantic import Field

from cia_cli import t2i
from cia_cli.plugin import (
    AttackContext,
    ChainAttack,
    ChainEvidence,
    CiaError,
    Defence,
    EmbeddingAttack,
    Floats,
    Guarantee,
    InputError,
    Ints,
    Learner,
    MembershipAttack,
    NotApplicableError,
    Observation,
    ObserverContext,
    Options,
    PropertyAttack,
    PropertyContext,
    PropertyEvidence,
    Records,
    Round,
    Safeguard,
    SourceAttack,
    T2IAttack,
    Workload,
    hookimpl,
    losses_and_norms,
)

calls = set()


def is_refused(use):
    try:
        use()
    except CiaError as error:
        return bool(error.cause and error.remedy and error.exit_code)
    return False


class Scale(Options):
    scale: float = Field(1, gt=0, description="multiplies the scores")


def check_records(records):
    assert isinstance(records, Records)
    first, rest = records[:2], records[np.arange(2, len(records))]
    assert torch.equal((first + rest).inputs, records.inputs)
    assert torch.equal(records[torch.tensor([1])].labels, records.labels[1:2])
    assert sum(len(batch) for batch in records.batches(size=7)) == len(records)
    copy = Records(stored=records.stored, labels=records.labels).to(device=torch.device("cpu"))
    assert copy.fingerprint == records.fingerprint != first.fingerprint
    assert list(first.hashes) == list(records.hashes[:2])


def final_model(context: AttackContext, candidates: Records, options: Scale) -> Floats:
    assert isinstance(context, AttackContext)
    check_records(candidates)
    view, signals, model = context.view, context.signals, context.view.final_model()
    assert (view.name, view.own_data) == ("model", None)
    assert is_refused(lambda: view.rounds)
    assert is_refused(lambda: context.own_records)
    assert is_refused(lambda: context.known_members)
    assert is_refused(context.shadows)
    assert context.seed(purpose="a") == context.seed("a") != context.seed("b")
    assert list(context.track(items="ab", task="Letters", total=2)) == ["a", "b"]

    logits, losses = signals.logits(model, candidates), signals.losses(model, candidates)
    assert logits.dtype == losses.dtype == np.float64
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits), candidates.labels, reduction="none"
    )
    assert np.allclose(losses, expected)
    assert signals.margins(model=model, records=candidates).shape == (len(candidates),)
    assert signals.gradient_norms(model=model, records=candidates).shape == (len(candidates), 2)
    scores = context.cached(inputs=["scores", 1], compute=lambda: -options.scale * losses)
    assert np.array_equal(context.cached(["scores", 1], lambda: 0 * losses), scores)
    return scores


def with_own_records(context, candidates, options):
    assert is_refused(context.shadows)
    model = context.view.final_model()
    usual = context.signals.losses(model, context.own_records).mean()
    return usual - context.signals.losses(model, candidates)


def with_known_members(context, candidates, options):
    model = context.view.final_model()
    usual = context.signals.losses(model, context.known_members).mean()
    return usual - context.signals.losses(model, candidates)


def with_shadows(context, candidates, options):
    losses = []
    for shadow in context.shadows():
        rows: Ints = np.concatenate([shadow.members, shadow.non_members])
        assert sorted(rows) == list(range(len(context.own_records)))
        assert len(context.own_records[shadow.members])
        losses.append(context.signals.losses(shadow.model, candidates))
    return np.mean(losses, axis=0) - context.signals.losses(context.view.final_model(), candidates)


def over_rounds(context, candidates, options):
    view, scores = context.view, np.zeros(len(candidates))
    if view.name == "participant":
        check_records(view.own_data)
    for number, round in enumerate(view.rounds, start=1):
        assert isinstance(round, Round)
        assert round.number == number
        assert set(round.participants) == set(view.clients)
        assert len(round.updates) == {"aggregate": 0, "participant": 1, "server": 3}[view.name]
        scores += context.signals.cosines(round.start(), [round.result], candidates)[:, 0]
    return scores


def owner(context, candidates, options):
    round = context.view.rounds[-1]
    assert tuple(update.client for update in round.updates) == tuple(context.view.clients)
    for update in round.updates:
        assert (update.kind, update.stage) == ("weights", "before_defence")
        assert update.count > 0
        assert update.load().keys() == round.start().keys()
    ends = [update.load for update in round.updates]
    return context.signals.cosines(model=round.start(), ends=ends, records=candidates)


def chain(evidence, options):
    assert isinstance(evidence, ChainEvidence)
    assert evidence.membership_scores.shape == evidence.flagged.shape
    return np.where(evidence.flagged, evidence.source_scores.argmax(axis=1), -1)


def never_applies(context, candidates, options):
    raise NotApplicableError(cause="It never applies.", remedy="Use another.")


def refuses(context, candidates, options):
    raise InputError("The options will not do.", "Change them.")


class MovedWords:
    def __init__(self, context, candidates, options):
        assert isinstance(context, ObserverContext)
        assert context.embedding in context.tensors
        assert context.seed(purpose="a") != context.seed("b")
        self.table, self.words = context.embedding, candidates.inputs.long()
        self.scores = np.zeros(len(candidates))

    def observe(self, observation):
        assert isinstance(observation, Observation)
        assert (observation.number > 0, observation.others) == (True, 1)
        change = observation.change(name=self.table)
        assert change.shape == observation.model[self.table].shape
        moved = (change.abs() > observation.rounding(name=self.table)).any(dim=1)
        whole = (moved[self.words] | (self.words == 0)).all(dim=1)
        self.scores = np.maximum(self.scores, whole.numpy())

    def conclude(self):
        return self.scores


class NearerUpdate:
    def __init__(self, context, options):
        assert isinstance(context, PropertyContext)
        assert context.embedding is None
        assert context.seed("a") != context.seed("b")
        assert len(context.own_has_property) == len(context.own_data)
        self.context, self.scores = context, []

    def observe(self, observation):
        context, model, distances = self.context, observation.model, []
        for with_property in (False, True):
            update = context.update(model=model, records=context.draw(with_property=with_property))
            assert update.kind == "gradient"
            played = context.combine(model=model, updates=[update])
            gaps = (played.change(name) - observation.change(name) for name in context.tensors)
            distances.append(sum(float(gap.square().sum()) for gap in gaps))
        self.scores.append(distances[0] / sum(distances))

    def conclude(self):
        return PropertyEvidence(scores=np.array(self.scores), word_weights=None)


class Clipping(Safeguard):
    def __init__(self, options):
        self.limit = options.scale

    def prepare(self, network):
        calls.add("prepare")
        assert isinstance(network, torch.nn.Module)

    def learner(self, workload):
        calls.add("learner")
        assert isinstance(workload, Workload)
        assert workload.epochs > 0

        def batches():
            calls.add("batches")
            return torch.randperm(workload.records).split(workload.batch_size)

        def backward(network, batch):
            calls.add("backward")
            losses, norms = losses_and_norms(network=network, batch=batch)
            (losses * (self.limit / norms).clamp(max=1)).mean().backward()

        return Learner(batches, backward, guarantee=Guarantee(epsilon=7, delta=0.001))

    def adjust_gradients(self, network):
        calls.add("adjust_gradients")
        assert all(parameter.grad is not None for parameter in network.parameters())

    def send(self, change):
        calls.add("send")
        assert change.ndim == 1
        return change + 1e-4 * torch.randn_like(change)

    def receive(self, change):
        calls.add("receive")
        return change.clamp(-1, 1)

    def release(self, change, largest_share):
        calls.add("release")
        assert 0 < largest_share <= 1
        return super().release(change, largest_share)


def denoising(context, queries, options):
    assert isinstance(context.target, t2i.Target)
    assert isinstance(queries[0], t2i.Query)
    target, count, t = context.target, len(queries), context.target.timesteps // 5
    pixels, captions = torch.stack([q.pixels for q in queries]), [q.caption for q in queries]
    assert target.takes_text
    assert pixels.shape == (count, 3, target.resolution, target.resolution)
    assert (target.prediction, target.guidance) == ("v_prediction", 1)
    assert 0 < target.alpha_bar(t) < 1
    assert target.fingerprint
    assert target.pipeline.unet
    assert target.scheduler.config
    assert target.runtime.device == pixels.device
    assert len(target.batcher.map("Counting", count, lambda rows: pixels[rows])) == count

    latents, noise = target.encode(pixels), target.noise(1, context.seed, "denoising")
    noisy = target.add_noise(latents, noise, t)
    predicted = target.predict_noise(noisy, t, captions)
    with target.half_precision():
        output = target.denoise(noisy, t, target.prompter.texts(captions))
    assert torch.allclose(target.as_noise(output, noisy, t), predicted, atol=0.05)
    assert target.wanted(latents, noise, t).shape == latents.shape
    assert target.screened(target.decode(latents)).shape == pixels.shape
    errors = (predicted - noise).square().flatten(1).mean(dim=1).tolist()
    return [t2i.Evidence(-options.scale * error) for error in errors]


def likeness(context, queries, options):
    assert isinstance(context, t2i.Context)
    target, embedder = context.target, context.embedder
    pixels = torch.stack([query.pixels for query in queries])
    assert (embedder.name, bool(embedder.fingerprint)) == ("pixels", True)
    assert is_refused(lambda: embedder.texts(["a photo"]))
    ((tokens, losses),) = t2i.invert(target, pixels, steps=1, learning_rate=0.01, seed=context.seed)
    noises = target.noise(count=1, seed=context.seed, purpose="likeness")
    pictures = t2i.generate(target, tokens, noises, steps=1)
    assert t2i.generate(target, [queries[0].caption], noises, 1).shape == pictures[:1].shape
    status = t2i.Status("Trying", 1, 1, "loss", losses, pictures[:, 0])
    assert (status.stage, status.done, status.total, status.measure) == ("Trying", 1, 1, "loss")
    assert len(status.values) == len(status.pictures)
    context.report(status)
    cosines = (embedder.pictures(pictures[:, 0]) * embedder.pictures(pixels)).sum(dim=1).tolist()
    return [
        t2i.Evidence(
            score=cosine,
            features={"denoising": [query.evidence["old-denoising"].score]},
            generations=generated,
            token=token,
        )
        for query, cosine, generated, token in zip(queries, cosines, pictures, tokens, strict=True)
    ]


def fit(members, non_members, options):
    calls.add("fit")
    middle = np.mean([each.score for each in (*members, *non_members)])
    return lambda evidence: evidence.score - middle + 0 * evidence.features["denoising"][0]


def about(name):
    return {"name": f"old-{name}", "version": "1", "summary": f"Uses {name}.", "paper": "None"}


@hookimpl
def register_attacks():
    return [
        MembershipAttack(**about("model"), code=final_model, options=Scale, decision=-1),
        MembershipAttack(**about("own"), code=with_own_records, grants=("own_records",)),
        MembershipAttack(**about("known"), code=with_known_members, grants=("known_members",)),
        MembershipAttack(
            **about("shadows"), code=with_shadows, grants=("own_records", "training_recipe")
        ),
        *(
            MembershipAttack(**about(view), code=over_rounds, view=view)
            for view in ("participant", "aggregate", "server")
        ),
        MembershipAttack(**about("skipped"), code=never_applies),
        MembershipAttack(**about("refusing"), code=refuses),
        SourceAttack(**about("owner"), code=owner, view="server", grants=("own_records",)),
        ChainAttack(**about("chain"), code=f"{__name__}:chain"),
        EmbeddingAttack(**about("words"), code=MovedWords, decision=0.5),
        PropertyAttack(**about("property"), code=NearerUpdate),
        T2IAttack(
            **about("denoising"),
            code=denoising,
            options=Scale,
            captions="optional",
            work=lambda options: {"denoise": 2},
        ),
        T2IAttack(
            **about("likeness"),
            code=likeness,
            needs_text=True,
            needs_embedder=True,
            captions="required",
            builds_on=("old-denoising",),
            fit=fit,
            needs_members=True,
            decision=0,
            work=lambda options: {"invert": 1, "generate": 1},
        ),
    ]


@hookimpl
def register_defences():
    return [
        Defence(**about("clipping"), code=Clipping, options=Scale),
        Defence(**about("hiding"), code=lambda options: Safeguard(), view="aggregate"),
    ]

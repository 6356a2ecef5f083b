"""What makes a large model fit: 16 bits, one load, checkpointed activations and placement."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels

from cia_cli.base import hub
from cia_cli.base.batching import OutOfMemoryError, Peak
from cia_cli.base.hashing import digest
from cia_cli.base.progress import silent
from cia_cli.base.runtime import Runtime
from cia_cli.core.records import MASK, Records
from cia_cli.models import custom, loaded, placement, precision
from cia_cli.models.architecture import TASK_TAG, build, identity_of, initial_weights
from cia_cli.models.checkpointing import checkpoint
from cia_cli.models.wrappers import unwrapped
from cia_cli.schema.manifest import Architecture
from cia_cli.schema.profile import Lora
from cia_cli.signals.backward import Pass, trained_tensors
from cia_cli.sources.fine_tune import open_weights
from cia_cli.tasks.catalogue import task_of
from cia_cli.training.steps import batch_loss
from tests import hub_models
from tests.samples import save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CPU = Runtime(torch.device("cpu"), None)
TOKENS = torch.randint(5, 205, (3, 24), generator=torch.Generator().manual_seed(0))
RECORDS = Records(TOKENS, TOKENS, {MASK: torch.ones_like(TOKENS)}, "input_ids")
FORMAT = {"layout": "joined", "loss": "all", "start": False, "end": False}


def llama(folder, dtype=torch.bfloat16, seed=0):
    hub.quieten_transformers()
    torch.manual_seed(seed)
    sizes = hub_models.SMALL | {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": 205}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.1, pad_token_id=0)
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    hub_models.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("base"))


def count_as_large(monkeypatch):
    monkeypatch.setattr(precision, "_LARGE", 0)
    custom._prototype.cache_clear()


@pytest.fixture(autouse=True)
def _nothing_loaded(monkeypatch):
    custom._prototype.cache_clear()
    loaded._shared.cache_clear()
    monkeypatch.setattr("cia_cli.sources.fidelity.require_some_skill", lambda task, fit, _: fit)
    monkeypatch.setattr("cia_cli.sources.fidelity.members_fit_worse", lambda *_, **__: ())


def described(folder, **more):
    said = {"task": "language-model", "labels": "tokens", "classes": 1} | more
    said.setdefault("lora", Lora(rank=2, targets=("all-linear",)))
    return Architecture(name=f"hf:{folder}", input_shape=(24,), **said)


def tuned(architecture):
    torch.manual_seed(0)
    start = initial_weights(architecture, 0, CPU)
    return {name: each + 0.02 * torch.randn_like(each) for name, each in start.items()}


def gradients(network, records=RECORDS):
    """Records x entries, all by the layer rules."""
    tensors = trained_tensors(network)
    made = Pass(network, tensors, records)
    assert made.by_rule == list(tensors)
    parts = (torch.cat([each.built() for each in made.gradients(name)]) for name in tensors)
    return torch.cat([each.flatten(1).float() for each in parts], dim=1)


def opened(**settings):
    for name, count in (("members", 40), ("non_members", 60)):
        table = hub_models.texts(count, seed=count).drop(["label"])
        settings[f"records.{name}"] = str(save(table, Path(f"{name}.parquet")))
    return open_weights("tuned", None, "run", settings | {"data.format": FORMAT}, silent)


@torch.no_grad()
def moved(model, by=0.05):
    for tensor in (each for each in model.parameters() if each.requires_grad):
        tensor += by * torch.randn_like(tensor)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("whole", [False, True])
def test_only_a_large_model_takes_gradients_in_16_bits(dtype, whole, monkeypatch):
    architecture = described(
        llama(Path("base").resolve(), dtype), **{"lora": None} if whole else {}
    )
    weights, identity = tuned(architecture), digest(identity_of(architecture))
    exact = build(architecture, weights, CPU)
    count_as_large(monkeypatch)
    network, products = build(architecture, weights, CPU), set()
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, given, output: products.add(output.dtype))
        if "lora_A." in name:
            layer.register_forward_hook(lambda _, given, output: products.add(given[0].dtype))
    ours, theirs = (each(input_ids=TOKENS) for each in (network, exact))
    frozen = {each.dtype for each in network.parameters() if not each.requires_grad}

    assert {each.dtype for each in exact.parameters()} == {torch.float32}
    assert (products, frozen) == ({dtype}, set() if whole else {dtype})
    assert all(each.equal(weights[name]) for name, each in network.state_dict().items())
    assert {t.dtype for t in initial_weights(architecture, 0, CPU).values()} == {torch.float32}
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)
    assert digest(identity_of(architecture)) != identity
    assert network.config._attn_implementation == "sdpa"
    with torch.no_grad():
        torch.testing.assert_close(network(input_ids=TOKENS), theirs, atol=1e-5, rtol=0)
    for each in (network, exact):
        batch_loss(each, RECORDS).backward()
    sent = [
        torch.cat([t.grad.flatten() for t in trained_tensors(each).values()])
        for each in (network, exact)
    ]
    assert torch.cosine_similarity(*sent, dim=0) > 0.999


def test_the_change_between_two_16_bit_checkpoints_is_exact(base, monkeypatch):
    count_as_large(monkeypatch)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    start = model.lm_head.weight.detach().clone()
    moved(model).save_pretrained("tuned")
    case, end = opened(**{"model.base": str(base)}), model.lm_head.weight.detach()
    before, after = case.signals.base_model(), case.rounds[-1].result()
    change = after["lm_head.weight"] - before["lm_head.weight"]

    assert precision.dtype_of(case.architecture) == torch.bfloat16
    assert change.equal(end.float() - start.float())
    assert not change.equal((end - start).float())


def test_an_adapters_base_is_loaded_once_and_its_own_tensors_are_not_rounded(base, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    (model := moved(peft.get_peft_model(model, config))).save_pretrained("tuned")
    count_as_large(monkeypatch)
    loads, load = [], loaded.model_from_hub
    monkeypatch.setattr(loaded, "model_from_hub", lambda *a, **k: loads.append(a) or load(*a, **k))
    case = opened()
    weights = case.rounds[-1].result()
    one, other = (build(case.architecture, w, CPU) for w in (weights, case.signals.base_model()))
    tables = [each.get_input_embeddings().weight for each in (one, other)]

    assert [each[3] for each in loads] == [torch.bfloat16]
    assert tables[0].data_ptr() == tables[1].data_ptr()
    assert all(t.equal(model.base_model.model.state_dict()[name]) for name, t in weights.items())


@pytest.mark.parametrize("start", [True, "olora"])
def test_an_adapter_leaves_the_shared_base_as_it_was(base, start):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    first = {name: each.clone() for name, each in model.state_dict().items()}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=start)
    model = peft.get_peft_model(model, config)
    moved(model.get_input_embeddings().requires_grad_())
    model.save_pretrained("tuned", save_embedding_layers=True)
    custom.prototype(described(base, lora=None, saved=str(Path("tuned")), saved_adapter=True))

    assert digest(initial_weights(described(base, lora=None), 0, CPU)) == digest(first)


def test_a_new_head_is_drawn_as_transformers_draws_it(base):
    architecture = described(base, lora=None, task="classification", labels="class", classes=3)
    heads = [initial_weights(architecture, seed, CPU)["score.weight"] for seed in (0, 1, 0)]
    with CPU.seeded(1):
        theirs = transformers.AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=3, dtype="float32"
        )

    assert heads[0].equal(heads[2])
    assert heads[1].equal(theirs.score.weight)
    assert not heads[0].equal(heads[1])


def test_a_model_that_is_saved_again_is_loaded_again():
    architecture = described(folder := llama(Path("base").resolve()))
    before = digest(identity_of(architecture))
    network = custom.prototype(architecture)
    (folder / "other.safetensors").touch()
    assert custom.prototype(architecture) is network
    llama(folder, seed=1)

    assert digest(identity_of(architecture)) != before


@pytest.mark.parametrize("large", [False, True])
def test_checkpointing_saves_memory_and_changes_no_gradient(base, large, monkeypatch):
    if large:
        count_as_large(monkeypatch)
    weights = tuned(architecture := described(base))
    plain, lean = (build(architecture, weights, CPU) for _ in range(2))

    def held(network):
        with Peak() as peak:
            outputs = task_of(network).forward(network, RECORDS)
        assert outputs.requires_grad
        return peak.alive

    assert checkpoint(lean)
    assert gradients(lean).equal(gradients(plain))
    assert held(lean) < held(plain) / 2


def test_checkpointed_blocks_train_as_plain_ones_do():
    def trained(lean):
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout()) for _ in "ab"]
        network = nn.Sequential(*blocks, nn.Linear(6, 4))
        vars(network)[TASK_TAG] = "classification"
        assert not lean or checkpoint(network)
        batch_loss(network, Records(torch.randn(8, 6), torch.arange(8) % 4)).backward()
        return digest(network.state_dict(), [each.grad for each in network.parameters()])

    assert trained(lean=True) == trained(lean=False)
    assert not checkpoint(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))


def test_a_base_that_is_too_large_for_the_device_is_spread_and_answers_the_same(base, monkeypatch):
    weights = tuned(architecture := described(base))
    plain = build(architecture, weights, CPU)
    # torch tells these names apart, and computes on the processor for each.
    first, second, host = map(torch.device, ("cpu", "cpu:1", "cpu:2"))
    beside, runtime = {second: 50_000, host: 10**6}, replace(CPU, device=first)
    monkeypatch.setattr(Runtime, "room", 140_000)
    monkeypatch.setattr(placement, "_HOST", host)
    custom._prototype.cache_clear()
    monkeypatch.setattr(placement, "_rooms_beside", lambda runtime: beside)
    network = build(architecture, weights, runtime)
    hooks = [each._hf_hook for each in network.modules() if hasattr(each, "_hf_hook")]
    here = [each for each in network.parameters() if not (each.is_meta or each.requires_grad)]

    assert {(h.execution_device, h.offload) for h in hooks} == {(second, False), (first, True)}
    assert sum(each.nbytes for each in here) <= 0.6 * 140_000 + 50_000
    assert gradients(network).equal(gradients(plain))
    assert digest(network.state_dict()) == digest(weights)
    with torch.no_grad():
        torch.testing.assert_close(network(input_ids=TOKENS), plain(input_ids=TOKENS))
    custom._prototype.cache_clear()
    beside[host] = 1000
    with pytest.raises(OutOfMemoryError, match="beside it"):
        build(architecture, weights, runtime)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(cia):
    transformers.LlamaConfig(dtype="bfloat16", num_hidden_layers=8).save_pretrained("empty")
    hub_models.tokenizer().save_pretrained("empty")
    data = save(hub_models.texts(200), Path("texts.parquet"))
    flags = "--model hf:empty --task language-model --lora-rank 2 --set runtime.memory_gb=2"
    result = cia("fl", "train", "--data", data, *flags.split())

    assert result.exit_code
    assert "weights take 3.5 GB, and there are 2 GB" in " ".join(result.stderr.split())


def test_no_kernel_is_fetched_from_the_hub(monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: fetched.append(name))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    file = llama(Path("base").resolve()) / "config.json"
    users = transformers.AutoModelForCausalLM.from_pretrained(file.parent)
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"attn_implementation": "own/kernel"})
    )
    network = custom.prototype(described(file.parent))
    with hub.loading("a layer", ""), suppress(ImportError):
        hub_kernels.get_kernel("own/kernel")

    assert (network.use_kernels, network.config._attn_implementation) == (False, "sdpa")
    assert users.use_kernels
    assert not unwrapped(users).use_kernels
    assert "USE_HUB_KERNELS" not in os.environ
    hub_kernels.get_kernel("the user's own")
    assert fetched == ["the user's own"]

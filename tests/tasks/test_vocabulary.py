"""The loss in chunks, against whole logits."""

import pytest
import torch
import transformers

from cia_cli.base.batching import Peak
from cia_cli.core.records import IGNORED, MASK, Records
from cia_cli.tasks import vocabulary
from cia_cli.tasks.language_model import LanguageModel

WORDS, TASK = 4000, LanguageModel()
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": WORDS}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
CONFIGS = {
    "plain": lambda: transformers.LlamaConfig(**SMALL),
    "with a bias": lambda: transformers.PhiConfig(**SMALL),
    "capped": lambda: transformers.Gemma2Config(**SMALL, head_dim=4, final_logit_softcapping=2.0),
}


def setting(kind, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MULTIPLIED", 5 * WORDS)
    monkeypatch.setattr(vocabulary, "_SUMMED_ON_CPU", 2 * WORDS)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    network.register_forward_hook(lambda network, given, output: output.logits)
    torch.nn.init.normal_(network.lm_head.bias) if network.lm_head.bias is not None else None
    network.lm_head.requires_grad_(False)
    tokens = torch.randint(WORDS, (3, 64))
    labels = tokens.masked_fill(torch.rand(3, 64) < 0.3, IGNORED)
    return network, Records(tokens, labels, {MASK: torch.ones_like(tokens)}, "input_ids")


@pytest.mark.parametrize("kind", CONFIGS)
def test_chunks_give_the_losses_gradients_and_standing_of_whole_logits(kind, monkeypatch):
    network, batch = setting(kind, monkeypatch)
    log_p, labels = network(batch.stored)[:, :-1].log_softmax(dim=2), batch.labels[:, 1:]
    own, scored = log_p.gather(2, labels.clamp_min(0)[..., None])[..., 0], labels != IGNORED
    expected = -(own * scored).sum(dim=1) / scored.sum(dim=1)
    losses = TASK.losses(TASK.forward(network, batch), batch.labels)
    torch.testing.assert_close(losses, expected)
    tensor, weights = network.model.layers[0].self_attn.v_proj.weight, torch.tensor([1.0, 2, -3])
    found, wanted = (torch.autograd.grad(each, tensor, weights) for each in (losses, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)

    with torch.no_grad():
        mean = (log_p.exp() * log_p).sum(dim=2)
        z = (own - mean) / ((log_p.exp() * log_p**2).sum(dim=2) - mean**2).sqrt()
        whole = torch.stack([own, z, (log_p.argmax(dim=2) == labels).float()], dim=2)
        found = TASK.forward(network, batch).unflatten(1, (-1, 3))
    torch.testing.assert_close(found, whole * scored[..., None], rtol=1e-3, atol=1e-3)


def test_a_pass_never_holds_all_the_logits(monkeypatch):
    network, batch = setting("plain", monkeypatch)
    with Peak() as peak:
        TASK.forward(network, batch).sum().backward()
    assert peak.bytes < 4 * WORDS * batch.labels.numel() / 4

"""A reference runs in the target's layers, and must be the model that it stands for."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from cia_cli.base.errors import InputError
from cia_cli.diffusion.options import PipelineOptions
from cia_cli.diffusion.reference import load_reference
from tests.diffusion import small
from tests.diffusion.small import predicted


def lora(folder):
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    get_peft_model(small.of_kind("sd1").pipeline.unet, config).save_pretrained(folder)
    return folder


def reference(target, model, base, shadow=None):
    return load_reference(
        target, str(model), base and str(base), shadow and str(shadow), PipelineOptions()
    )


@pytest.mark.parametrize("which", ["base", "whole shadow", "adapter off", "shadow's adapter"])
def test_it_predicts_as_that_model_does_and_leaves_the_target_as_it_was(which):
    first, second = small.model(), small.model(seed=1)
    model, base, shadow, meant = {
        "base": ((second,), first, None, (first,)),
        "whole shadow": ((first, lora("a")), first, second, (second,)),
        "adapter off": ((first, "a"), first, None, (first,)),
        "shadow's adapter": ((first, "a"), first, lora("b"), (first, "b")),
    }[which]
    target = small.target(*model)
    before = predicted(target)
    with reference(target, model[0], base, shadow).in_place():
        torch.testing.assert_close(
            predicted(target), predicted(small.target(*meant)), atol=1e-4, rtol=0
        )
    assert predicted(target).equal(before)
    assert not any(each.requires_grad for each in target.pipeline.unet.parameters())


def test_halfway_and_shifted_by_half_the_changes_it_is_the_target():
    target = small.target(small.model(), lora("a"))
    base, before = reference(target, small.model(), small.model(seed=1)), predicted(target)
    with base.in_place(0.5, dict(base.changes()), 0.5):
        for _ in range(2):
            torch.testing.assert_close(predicted(target), before, atol=1e-4, rtol=0)
    assert predicted(target).equal(before)


@pytest.mark.parametrize(
    ("kind", "cause"), [("sd1", "very weights"), ("xl", "other layers"), ("sd2", "predicts v_")]
)
def test_a_base_that_cannot_be_one_is_refused(kind, cause):
    with pytest.raises(InputError, match=cause):
        reference(small.of_kind("sd1"), "elsewhere", small.model(kind))

import copy

import torch

from cia_cli.base.progress import silent
from cia_cli.diffusion.tuning import TuningOptions, fine_tune
from tests.diffusion import small


def test_a_batch_in_parts_gives_the_whole_batchs_gradient():
    target = small.of_kind("sd1")

    def gradient(at_once):
        target.batcher.limits["fine-tuning"], sizes = at_once, []
        denoiser = copy.deepcopy(target.pipeline.unet)
        denoiser.conv_out.requires_grad_()
        denoiser.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
        options = TuningOptions(epochs=1)
        list(fine_tune(denoiser, target, small.pixels(3), ["a", "b", "c"], options, 0, silent))
        return denoiser.conv_out.weight.grad, sizes

    (whole, at_once), (summed, in_parts) = gradient(3), gradient(2)
    assert (at_once, in_parts) == ([3], [2, 1])
    torch.testing.assert_close(summed, whole, rtol=1e-3, atol=1e-5)

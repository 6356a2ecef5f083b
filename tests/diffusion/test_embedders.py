import huggingface_hub
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data
from torchvision.transforms.functional import to_pil_image, to_tensor

from cia_cli import t2i
from cia_cli.base.errors import InputError
from cia_cli.base.runtime import Runtime
from cia_cli.diffusion import captions, embedders
from tests.diffusion import small

CPU = Runtime(torch.device("cpu"), 8)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub cache, and no network."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_clip_embeds_as_open_clip_does(hub):
    small.put_in_hub_cache(hub, embedders.CLIP, small.clip())
    embedder, picture = (
        embedders.load_embedder("clip", CPU),
        to_pil_image(small.pixels(1, 0, 64)[0]),
    )
    model, prepare = open_clip.create_model_from_pretrained(f"local-dir:{small.clip()}")
    expected = model.encode_image(prepare(picture)[None], normalize=True)
    assert torch.dist(embedder.pictures(to_tensor(picture)[None]), expected) < 0.01
    words = model.encode_text(open_clip.tokenize(["a cat"]), normalize=True)
    torch.testing.assert_close(embedder.texts(["a cat"]), words)


@pytest.mark.parametrize(("name", "other"), [("clip", "dinov2"), ("dinov2", "clip")])
def test_a_failed_download_names_the_alternatives(hub, name, other):
    with pytest.raises(InputError, match=f"--embedder {other}.*--embedder pixels"):
        embedders.load_embedder(name, CPU)


def test_no_embedder_runs_on_random_weights(hub):
    clip = small.put_in_hub_cache(hub, embedders.CLIP, small.clip())
    (clip / "open_clip_model.safetensors").unlink()
    layout = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(layout).save_pretrained("dinov2")
    file = small.put_in_hub_cache(hub, embedders.DINOV2, "dinov2") / "model.safetensors"
    save_file({key: w for key, w in load_file(file).items() if "mlp" not in key}, file)
    with pytest.raises(InputError, match="embedder clip"):
        embedders.load_embedder("clip", CPU)
    with pytest.raises(InputError, match=r"lacks \d+ of the weights"):
        embedders.load_embedder("dinov2", CPU)


def test_the_real_dinov2_knows_a_picture_when_it_is_mirrored():
    try:
        embedder = embedders.load_embedder("dinov2", CPU)
    except InputError as error:
        pytest.skip(error.cause)
    cat, cup = (to_tensor(Image.fromarray(a).resize((96, 96))) for a in (data.cat(), data.coffee()))
    vectors = embedder.pictures(torch.stack([cat, cat.flip(2), cup]))
    assert vectors[0] @ vectors[1] > 0.8 > 0.4 > vectors[0] @ vectors[2]


@pytest.mark.parametrize(
    ("features", "widths"),
    [
        ("pixels", {"pixels": 3 * 16 * 16}),
        ("pixel-distance", {"pixel-distance": 1}),
        ("all", {"caption-distance": 1, "embedding": 16, "embedding-distance": 1}),
    ],
)
def test_the_caption_attack_has_its_papers_features(hub, features, widths):
    small.put_in_hub_cache(hub, embedders.CLIP, small.clip())
    settings = small.QUICK | {"t2i.caption.features": features}
    arguments = {"model": small.model(), "method": "caption", "settings": settings}
    pictures = [small.write_pictures("pictures", 1)]
    (image,) = t2i.infer(pictures, embedder="clip", **arguments).images
    assert {name: len(values) for name, values in image.features.items()} == widths
    if features == "all":
        with pytest.raises(InputError, match="pixels cannot embed a caption"):
            t2i.infer(pictures, **arguments)


def test_blip_writes_the_captions_that_are_missing(hub):
    folder = small.write_pictures("pictures", 2)
    (folder / "001.txt").unlink()
    with pytest.raises(InputError, match=r"blip.*--caption"):
        t2i.infer([folder], model=small.model(), method="clid")

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat"]
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    text = tower | {"vocab_size": len(words), "bos_token_id": 2, "sep_token_id": 3}
    layout = transformers.BlipConfig(text_config=text, vision_config=tower | {"image_size": 32})
    blip = transformers.BlipForConditionalGeneration(layout)
    blip.text_decoder.cls.predictions.bias[words.index("cat")] = 100
    blip.save_pretrained("blip")
    transformers.BlipProcessor(
        transformers.BlipImageProcessor(size={"height": 32, "width": 32}),
        transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}),
    ).save_pretrained("blip")
    small.put_in_hub_cache(hub, captions.BLIP, "blip")
    given, written = t2i.infer([folder], model=small.model(), method="clid").images
    assert (given.caption, set(written.caption.split())) == ("a photo of 0", {"cat"})

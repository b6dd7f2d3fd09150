import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer
from transformers import CLIPTextConfig, CLIPTextModelWithProjection

from petreid.config.sections import PromptSettings
from petreid.models.clip_text import AttentionPooling, DescriptionGenerator, TextEncoder
from petreid.store.weights import fetch_hub_file

CLIP = "timm/vit_base_patch32_clip_224.openai"


@pytest.fixture(scope="module")
def weights():
    return fetch_hub_file(CLIP, "open_clip_model.safetensors")


@pytest.fixture(scope="module")
def text_encoder(weights):
    return TextEncoder(weights, quick_gelu=True)


@pytest.fixture
def tokenizer():
    return Tokenizer.from_file(str(fetch_hub_file(CLIP, "tokenizer.json")))


def build_reference_text_encoder(weights):
    stored = safetensors.torch.load_file(weights)
    state = {
        "text_model.embeddings.token_embedding.weight": stored["token_embedding.weight"],
        "text_model.embeddings.position_embedding.weight": stored["positional_embedding"],
        "text_projection.weight": stored["text_projection"].T,
    }
    names = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for kind in ("weight", "bias"):
        state[f"text_model.final_layer_norm.{kind}"] = stored[f"ln_final.{kind}"]
        for index in range(12):
            source, target = f"transformer.resblocks.{index}", f"text_model.encoder.layers.{index}"
            for source_name, target_name in (names | {"attn.out_proj": "self_attn.out_proj"}).items():
                state[f"{target}.{target_name}.{kind}"] = stored[f"{source}.{source_name}.{kind}"]
            for letter, chunk in zip("qkv", stored[f"{source}.attn.in_proj_{kind}"].chunk(3), strict=True):
                state[f"{target}.self_attn.{letter}_proj.{kind}"] = chunk
    model = CLIPTextModelWithProjection(CLIPTextConfig())
    model.load_state_dict(state)
    return model.eval()


@torch.no_grad()
def test_description_generator_with_real_word_embeddings_matches_transformers(weights, text_encoder, tokenizer):
    species, words = ["dog", "polar bear"], ["small brown and white", "very big old wet"]
    generator = DescriptionGenerator(species, tokenizer, text_encoder, PromptSettings(meta_net=False))
    token_ids = torch.tensor([tokenizer.encode(text).ids[1:-1] for text in words])
    generator.words.copy_(text_encoder.token_embedding(token_ids))

    sentences = [tokenizer.encode(f"A photo of a {w} {s}.").ids for w, s in zip(words, species, strict=True)]
    padded = torch.tensor([ids + [0] * (77 - len(ids)) for ids in sentences])
    expected = build_reference_text_encoder(weights)(padded).text_embeds
    torch.testing.assert_close(generator(text_encoder, torch.arange(2), None), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_meta_net_adds_the_same_offset_to_every_learned_token(text_encoder, tokenizer):
    torch.manual_seed(0)
    generator = DescriptionGenerator(["dog"], tokenizer, text_encoder, PromptSettings())
    shapes = [tuple(parameter.shape) for parameter in generator.meta_net.parameters()]
    assert shapes == [(32, 512), (32,), (512, 32), (512,)]
    image, label = torch.randn(1, 512), torch.zeros(1, dtype=torch.long)
    with_meta_net = generator(text_encoder, label, image)
    generator.words += generator.meta_net(image)
    generator.meta_net = None
    torch.testing.assert_close(with_meta_net, generator(text_encoder, label, None))


@torch.no_grad()
def test_attention_pooling_starts_as_the_mean_and_is_a_softmax_within_each_label():
    torch.manual_seed(0)
    pooling, descriptions, labels = AttentionPooling(8), torch.randn(11, 8), torch.arange(11) % 3
    groups = [descriptions[labels == label] for label in range(3)]
    torch.testing.assert_close(pooling(descriptions, labels, 3), torch.stack([group.mean(0) for group in groups]))
    pooling.query.normal_(std=50)
    expected = torch.stack([(group @ pooling.query).softmax(0) @ group for group in groups])
    torch.testing.assert_close(pooling(descriptions, labels, 3), expected, atol=1e-4, rtol=1e-4)

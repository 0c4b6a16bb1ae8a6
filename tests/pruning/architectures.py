"""Small random copies of real architectures, each with its inputs."""

import timm
import torch
import torchvision
import transformers as hf

from tests import models

_LLAMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}
_FOUR_HEADS = models.ENCODER | {"num_attention_heads": 4}


def _images(size, other=None):
    """With ``unseen``, every kind of input has other sizes."""
    return lambda unseen=False: (
        3 * torch.randn(5, 3, *(other or (size, size))) if unseen else torch.randn(3, 3, size, size)
    )


def _text(unseen=False):
    if not unseen:
        return models.text()
    mask = torch.arange(11) >= torch.tensor([[0], [2], [0], [6], [1]])  # Padded on the left.
    return {"input_ids": torch.randint(3, 30, mask.shape), "attention_mask": mask.long()}


def _two_texts(unseen=False):
    inputs = _text(unseen)
    return inputs | {"decoder_input_ids": inputs["input_ids"][:, : 9 if unseen else 5].flip(0)}


def _bert(**options):
    return hf.BertForSequenceClassification(hf.BertConfig(**_FOUR_HEADS, **models.WORDS, **options))


def _gpt2(**options):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 16}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **models.WORDS, **options))


def _llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**models.ENCODER | _LLAMA, **models.WORDS, **options))


def _vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**_FOUR_HEADS, image_size=8, patch_size=4))


def _hf_resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return hf.ResNetForImageClassification(config)


def _mobilenet():
    blocks = [[1, 8, 1, 1], [3, 16, 2, 2], [3, 16, 1, 2]]
    return torchvision.models.MobileNetV2(4, inverted_residual_setting=blocks)


def _densenet():
    return torchvision.models.DenseNet(4, (2, 2), 8, bn_size=2, num_classes=4)


def _hf(name, head="ForCausalLM", **options):
    def build():
        config = getattr(hf, f"{name}Config")(**_FOUR_HEADS | models.WORDS | options)
        return getattr(hf, name + head)(config)

    return build


def _timm(name, **options):
    return lambda: timm.create_model(name, num_classes=4, **options)


def _regnet():
    regnet = torchvision.models.regnet
    blocks = regnet.BlockParams([1, 1], [16, 32], [16, 32], [1.0, 1.0], [2, 2], 0.25)
    return regnet.RegNet(blocks, num_classes=4, stem_width=8)


def _shufflenet():
    return torchvision.models.ShuffleNetV2([2, 2, 2], [8, 16, 16, 32, 32], num_classes=4)


def _efficientnet():
    block = torchvision.models.efficientnet.MBConvConfig
    blocks = [block(1, 3, 1, 8, 8, 1), block(4, 3, 2, 8, 16, 2)]
    return torchvision.models.EfficientNet(blocks, 0.2, num_classes=4, last_channel=16)


def _torchvision_resnet():
    resnet = torchvision.models.resnet
    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=4)


def _torchvision_swin():
    return torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [2, 2], num_classes=4)


_ANY_SIZE = _images(32, (45, 38))
_GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
_CLASSES = "ForSequenceClassification"
_GATES = ["gate_proj", "up_proj", "q_proj"]

# Each has its inputs, and the ends of the names of layers that must narrow.
ARCHITECTURES = {
    "BERT": (_bert, _text, ["intermediate.dense", "query", "value"]),
    "DistilBERT": (models.distilbert, _text, ["lin1", "q_lin"]),
    "GPT-2": (_gpt2, _text, ["c_fc", "c_attn"]),
    "Llama": (_llama, _text, ["gate_proj", "up_proj", "q_proj", "k_proj"]),
    "ViT": (_vit, _images(8), ["0.mlp.fc1", "0.attention.q_proj"]),
    "timm ViT": (models.timm_vit, _images(8), ["fc1", "qkv"]),
    "ResNet": (lambda: models.resnet(0), _ANY_SIZE, ["conv1", "conv2", "downsample.1"]),
}
MORE = {  # Their tests are slow.
    "BERT, eager": (lambda: _bert(attn_implementation="eager"), _text, ["key"]),
    "Llama, eager": (lambda: _llama(attn_implementation="eager"), _text, ["v_proj"]),
    "T5": (models.t5, _two_texts, ["wi"]),
    "Hugging Face ResNet": (_hf_resnet, _ANY_SIZE, ["shortcut.convolution"]),
    "MobileNetV2": (_mobilenet, _ANY_SIZE, ["conv.0.0", "conv.1.0", "3.conv.2"]),
    "DenseNet": (_densenet, _ANY_SIZE, ["conv0", "conv1", "conv2"]),
    "ConvNeXt": (models.convnext, _ANY_SIZE, ["fc1"]),
    "MobileNetV3": (
        _timm("mobilenetv3_small_050"),
        _ANY_SIZE,
        ["conv_dw", "conv_reduce", "conv_pwl"],
    ),
    "RoBERTa": (_hf("Roberta", _CLASSES), _text, ["intermediate.dense", "query"]),
    "ELECTRA": (_hf("Electra", _CLASSES, embedding_size=8), _text, ["intermediate.dense", "key"]),
    "ALBERT": (_hf("Albert", _CLASSES, embedding_size=8), _text, ["ffn", "query"]),
    "DeBERTa-v2": (
        _hf("DebertaV2", _CLASSES, pooler_hidden_size=16),
        _text,
        ["intermediate.dense"],
    ),
    "ModernBERT": (_hf("ModernBert", _CLASSES, cls_token_id=1, sep_token_id=2), _text, ["Wi"]),
    "BART": (models.bart, _two_texts, ["fc1", "q_proj"]),
    "Mistral": (_hf("Mistral", **_GROUPED, sliding_window=4), _text, _GATES),
    "Qwen2": (_hf("Qwen2", **_GROUPED), _text, _GATES),
    "Qwen3": (_hf("Qwen3", **_GROUPED), _text, ["gate_proj"]),
    "Gemma 2": (_hf("Gemma2", **_GROUPED), _text, _GATES),
    "Phi-3": (_hf("Phi3"), _text, ["gate_up_proj"]),
    "OPT": (_hf("OPT", ffn_dim=24, word_embed_proj_dim=16), _text, ["fc1", "q_proj"]),
    "GPT-NeoX": (_hf("GPTNeoX", rotary_pct=0.5), _text, ["dense_h_to_4h", "query_key_value"]),
    "StarCoder2": (_hf("Starcoder2", **_GROUPED), _text, ["c_fc", "q_proj"]),
    "Swin": (models.swin, _images(8, (14, 10)), ["fc1"]),
    "gMixer": (
        lambda: timm.models.MlpMixer(
            4, 32, embed_dim=16, num_blocks=2, mlp_layer=timm.layers.GluMlp
        ),
        _images(32),
        ["mlp_channels.fc1"],
    ),
    "EVA-02": (
        _timm("eva02_tiny_patch14_224", img_size=28, embed_dim=24, depth=2),
        _images(28),
        ["fc1"],
    ),
    "PoolFormer": (
        lambda: timm.models.MetaFormer(num_classes=4, depths=[1, 1], dims=[8, 16]),
        _ANY_SIZE,
        ["mlp.fc1"],
    ),
    "timm EfficientNet": (_timm("test_efficientnet"), _ANY_SIZE, ["conv_pw", "conv_dw"]),
    "RegNet": (_regnet, _ANY_SIZE, ["f.a.0", "fc1"]),
    "ShuffleNetV2": (_shufflenet, _ANY_SIZE, ["branch2.0"]),
    "EfficientNet": (_efficientnet, _ANY_SIZE, ["fc1", "2.0.block.0.0"]),
    "SqueezeNet": (
        lambda: torchvision.models.squeezenet1_1(num_classes=4),
        _ANY_SIZE,
        ["squeeze", "expand3x3"],
    ),
    "torchvision ResNet": (_torchvision_resnet, _ANY_SIZE, ["conv1", "conv2"]),
    "torchvision Swin": (_torchvision_swin, _images(8, (14, 10)), ["mlp.0"]),
}
ARCHITECTURES |= MORE


def logits(model, inputs):
    outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return getattr(outputs, "logits", outputs)

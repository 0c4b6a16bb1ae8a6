"""Small random copies of real architectures, each with its inputs."""

import timm
import torch
import torchvision
import transformers as hf

from tests import models

_LLAMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}
_FOUR_HEADS = models.ENCODER | {"num_attention_heads": 4}


def _images(size):
    return lambda: torch.randn(3, 3, size, size)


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


# Each has its inputs, and the ends of the names of layers that must narrow.
ARCHITECTURES = {
    "BERT": (_bert, models.text, ["intermediate.dense", "query", "value"]),
    "BERT, eager": (lambda: _bert(attn_implementation="eager"), models.text, ["key"]),
    "DistilBERT": (models.distilbert, models.text, ["lin1", "q_lin"]),
    "GPT-2": (_gpt2, models.text, ["c_fc", "c_attn"]),
    "Llama": (_llama, models.text, ["gate_proj", "up_proj", "q_proj", "k_proj"]),
    "Llama, eager": (lambda: _llama(attn_implementation="eager"), models.text, ["v_proj"]),
    "T5": (models.t5, models.two_texts, ["wi"]),
    "ViT": (_vit, _images(8), ["0.mlp.fc1", "0.attention.q_proj"]),
    "timm ViT": (models.timm_vit, _images(8), ["fc1", "qkv"]),
    "ResNet": (lambda: models.resnet(0), _images(32), ["conv1", "conv2", "downsample.1"]),
    "Hugging Face ResNet": (_hf_resnet, _images(32), ["shortcut.convolution"]),
    "MobileNetV2": (_mobilenet, _images(32), ["conv.0.0", "conv.1.0", "3.conv.2"]),
    "MobileNetV3": (
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=4),
        _images(32),
        ["conv_dw", "conv_reduce", "conv_pwl"],
    ),
    "DenseNet": (_densenet, _images(32), ["conv0", "conv1", "conv2"]),
    "ConvNeXt": (models.convnext, _images(32), ["fc1"]),
}


def logits(model, inputs):
    outputs = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return getattr(outputs, "logits", outputs)

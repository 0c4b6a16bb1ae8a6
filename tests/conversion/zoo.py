"""Tiny random models of the architectures in transformers and timm, each with a batch to run on.

A model's config is its default one, shrunk field by field: SMALL holds the rules that serve all
architectures, and CONFIGS the exceptions. The inputs follow from the signature of `forward`, and
INPUTS holds the exceptions to that.
"""

import copy
import dataclasses
import inspect
import re
import warnings
from collections.abc import Mapping
from unittest import mock

import timm
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY, IMAGE, RATE = 2, 12, 32, 2, 2, 128, 32, 0.1

LEFT_OUT = {
    "needs another package": "dinat higgs_audio_v2_tokenizer layoutlmv2",
    "has no forward pass on tensors alone": """bark edgetam_video glm_image_vqmodel sam2_video
        sam3_tracker_video sam3_video""",
    "AutoModel cannot build it from its own config": """evolla musicgen musicgen_melody
        voxtral_realtime_text""",
    "its output is codes, constant or all but zero": """liquid_codec pp_ocrv5_mobile_rec
        pp_ocrv6_small_rec pp_ocrv6_tiny_rec wavtokenizer_encoder""",
    "its config ties sizes together in ways of its own": """apertus1p5 dots3_note dots3_note_text
        edgetam edgetam_vision_model efficientloftr fast_vlm granite4_vision omdet-turbo
        perception_lm pp_doclayout_v3 pp_ocrv6_medium_det pp_ocrv6_small_det tvp univnet uvdoc
        weathernext2""",
    "needs labels, or inputs of a form of its own": """clvp fastspeech2_conformer
        fastspeech2_conformer_with_hifigan inkling2_vision instructblipvideo kimi_k25_vision
        liquid_codec_decoder minicpm_ocr_vision minicpmv4_7_vision muse_glimmer_assistant neucodec
        pe_audio_video pe_audio_video_encoder pi0 pi05 voxtral_realtime xcodec2""",
}
TRANSFORMERS = sorted(set(MODEL_MAPPING_NAMES) - set(" ".join(LEFT_OUT.values()).split()))

# A pattern for the whole of a field's name, and the most that the field, or each entry of it, may
# be. The first match holds, and None leaves the field as it is.
SMALL = {
    r"type_vocab_sizes?|max_2d_position_embeddings|num_feat_extract_layers": None,
    r".*vocab(_size)?(_per_layer_input)?|codebook_size|num_embeddings|num_\w+_labels": VOCABULARY,
    r"max_\w*position(_embedding)?s|n_positions|n_ctx|max_seq_len|model_max_length": 128,
    r"(?!qk_head).*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|num_pos_feats": WIDTH // HEADS,
    r".*heads(_per_stage|_per_layer)?|n_head|num_query_groups": HEADS,
    r"(.*_)?(num|n)_(\w+_)?layers?|(.*coder_|[lxr]_)?layers|depths?|.*_numb_of_layers": LAYERS,
    r".*(intermediate|ffn|feed_?forward|mlp)_(hidden_)?(size|dim)(_mlp)?|d_?ff|dim_ff|d_inner": 64,
    r".*(hidden|embed|embedding|emb|proj|projection|output)_(size|dim)s?|.*lora_rank": WIDTH,
    r"d_model|n_embd|dim|(mask|project|codebook|conv|condition|latent|.*vector)_dim": WIDTH,
    r"hidden_size_\w+|.*_(conv|in|mid|out|feature|initial)_channels?|base_channels": WIDTH,
    r"(mask|fpn)_feature_size|output_channels|.*_units|lru_width|d_latents|.*feature_dims": WIDTH,
    r"upsample_groups|vector_quantization_hidden_dimension|intra_bottleneck_size|vit_dim": WIDTH,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num|num_quantizers|num_frames": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|num_codebooks|n_codebooks": 2,
    r"num_conv_pos_embedding_groups|num_self_attends_per_block|num_filters|num_groups": 2,
    r"n_group|topk_group|num_expert_group|(mamba_)?n_groups|first_k_dense_replace": 1,
    r"mm_tokens_per_image|flow_size": 4,
    r"vision_feature_layer|word_\w+_layer|\w+_(visual|attn|block)_ind(ex|ic)es": 1,
    r"sliding_window(_size)?|attention_window|(mamba_)?chunk_size|index_(topk|kpool)": 8,
    r"(ssm_)?state_size|mamba_d_state|num_(queries|latents|query_tokens|conv_pos_embeddings)": 8,
    r"patch_size|rotary_dim|groups_width|resampler_n_latents": 8,
    r"(pretrain_)?image_size|img_size": IMAGE,
}
RATES = re.compile(r".*(dropout|pdrop|drop_?path|drop_(\w+_)?rate|_drop$).*")
FIXED = {
    r"use_cache|apply_spec_augment": False,  # SpecAugment draws from NumPy's generator.
    r".*layerdrop": 0.0,
    r"image_token_(id|index)": VOCABULARY - 1,
    r"audio_token_(id|index)": VOCABULARY - 2,
}


def _rope(*sections, **more):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}


SERIES = "autoformer|informer|time_series_transformer"

# Patterns for model types, so that they hold for a sub-config too, and fields to set. A dict given
# for a sub-config sets fields of that.
CONFIGS = {
    SERIES: {"prediction_length": 8, "context_length": 12, "num_time_features": 1},
    "audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 32},
    "bamba": {"attn_layer_indices": [1]},
    "bamba|falcon_h1|granitemoehybrid": {"mamba_d_head": WIDTH},
    "blt_local_encoder": {"num_hidden_layers": LAYERS},
    "bridgetower(_text_model|_vision_model)?|bros": {"hidden_size": 64},
    "chameleon|emu3": {"vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}},
    "clap_audio_model": {"patch_embeds_hidden_size": 4, "spec_size": 128, "window_size": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(3, 3, 2)}},
    "(cosmos3_edge|ernie4_5_vl_moe|glm(4v|_image|_ocr))_text": {"rope_parameters": _rope(3, 3, 2)},
    "(hunyuan|hy_v4|paddleocr|qwen2(_5)?)_(vl|omni)_text": {"rope_parameters": _rope(3, 3, 2)},
    "cvt": {"depth": [1, 2, 3]},
    "dac": {"encoder_hidden_size": 4},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_(ocr2_text|v2)|dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4},
    "depth_pro": {"patch_size": IMAGE, "intermediate_hook_ids": [1, 0]},
    "diffllama": {"attention_dropout": 0.0},  # It refuses any other.
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "(donut-|maskformer-)?swin(v2)?": {"embed_dim": 8, "window_size": 2, "patch_size": 2},
    "dory": {"num_hidden_layers": 6, "layer_types": None},
    "dots1": {"n_shared_experts": 1},
    "efficientnet|align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.25},
    "efficientnet": {"hidden_dim": 128},
    "efficientnet|align(_vision_model)?": {"initializer_range": 0.8},  # Or the signal dies out.
    "hgnet_v2|mobile(net_v.|vit.*)": {"initializer_range": 0.3},
    "gemma3n_vision|levit|timm_wrapper|vibevoice_acoustic.*": {"initializer_range": 0.15},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1], "block_repeats": None},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma3n_vision|timm_wrapper": {"architecture": "test_resnet", "model_args": {}},
    "gemma4_audio": {"subsampling_conv_channels": [32, 8]},
    "glm4v_moe_text": {"rope_parameters": _rope(2, 1, 1, partial_rotary_factor=0.5)},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hgnet_v2": {"stem_channels": [3, 8, WIDTH]},
    "hiera|focalnet": {"embed_dim": 8},
    "hunyuan_v(1_dense|1_moe|l_text)|ministral": {"head_dim": WIDTH // HEADS},
    "inkling_vision": {"n_layers": LAYERS},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_num_heads": 1},
    "kolibri1(_1)?": {"mlp_only_layers": [0]},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8, "input_size": IMAGE},
    "levit": {"patch_size": 16, "image_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"qk_head_dim": None},
    "lw_detr_vit": {"num_windows": 4},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "mamba2": {"head_dim": WIDTH},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mobilenet_v[12]": {"depth_multiplier": 0.25},
    "mobilevitv2": {"image_size": 64, "width_multiplier": 0.25},
    "muse_spark_audio": {"num_hidden_layers": 4},
    "nemotron|moonshine_streaming": {"num_key_value_heads": HEADS},
    "qwen4_exp_text": {f"indexer_{key}": 2 for key in ("n_heads", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8},
    "reformer": {"axial_pos_shape": [3, 4], "axial_pos_embds_dim": [8, 24]},
    "sam[23]_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "sam2_hiera_det_model": {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64]},
    "sam2_vision_model": {"backbone_channel_list": [64, 32, 16, 8]},
    "seggpt": {"image_size": [64, 32], "merge_index": 0, "intermediate_hidden_state_indices": [1]},
    "step3p5": {"sliding_window": 8},
    "t5gemma2_text": {"dropout_rate": RATE},
    "timm_backbone": {"backbone": "test_resnet"},
    "vipllava": {"vision_feature_layers": [0, 1]},
    "xcodec": {"codebook_dim": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]},
    "zamba2?": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH},
}

# Language models that also take images or sound, but not in a form that `_with_media` makes.
TEXT_ONLY = """aria chameleon deepseek_ocr2 deepseek_vl_hybrid embedding_gemma2 emu3 fun_asr_nano
    fuyu gemma3n gemma4 gemma4_unified glm_image glmasr granite_docling granite_speech
    granite_speech_plus inkling2 inkling2_loop inkling_mm_model kimi_k25 lfm2_vl llama4 llava_next
    llava_next_video llava_onevision minicpm_ocr minicpmv4_6 minicpmv4_7 mistral_large4 mllama
    molmo2 molmo3 moss_transcribe_diarize muse_glimmer muse_spark musicflamingo nemo_speechlm neomme
    ovis2_5 paddleocr_vl qwen2_audio qwen3_asr t5gemma2 unlimited_ocr video_llama_3"""


def _ids(*shape):
    return torch.randint(3, 30, (BATCH, *(shape or [LENGTH])))


def _ones(*shape):
    return torch.ones(BATCH, *shape, dtype=torch.long)


def _floats(*shape):
    return torch.randn(BATCH, *shape)


def _count(*shape):
    return _ones(*shape).cumsum(-1)


# Patterns for model types, and inputs to add or replace. A tuple is the shape of a random sample.
INPUTS = {
    SERIES: {"past_values": (19,), "past_time_features": (19, 1), "past_observed_mask": _ones(19)}
    | {"future_values": (8,), "future_time_features": (8, 1)},
    "audio-spectrogram-transformer": {"input_values": (32, 32)},
    "blip_2_qformer": {"query_embeds": (8, WIDTH), "encoder_hidden_states": (LENGTH, WIDTH)},
    "bros|udop": {"bbox": _count(LENGTH, 4) / 8},
    "clap": {"input_features": (1, 64, 64)},
    "decision_transformer": {"states": (4, 17), "actions": (4, 4), "returns_to_go": (4, 1)}
    | {"timesteps": _count(4)},
    "depth_pro": {"pixel_values": (3, 128, 128)},
    "dia": {"decoder_input_ids": _count(8, 9)},
    "lightglue": {"pixel_values": (2, 3, 32, 32)},
    "fun_asr_nano_encoder": {"input_features": (16, 560), "input_features_mask": _ones(16)},
    "gemma3n_audio": {"audio_mel": (32, 128), "audio_mel_mask": _ones(32) == 0},
    "gemma4_audio": {"input_features": (32, 32)},
    "gemma4_vision": {"pixel_values": (9, 192)}
    | {"pixel_position_ids": torch.cartesian_prod(*[torch.arange(3)] * 2).repeat(BATCH, 1, 1)},
    "glmasr_encoder|voxtral_realtime_encoder": {"input_features": (128, 32)},
    "granite_speech5_.*": {"input_features": (32, 320)},
    "idefics": {"pixel_values": (1, 3, IMAGE, IMAGE), "image_attention_mask": _ones(LENGTH, 1)},
    "instructblip": {"qformer_input_ids": _count(4)},
    "kosmos-2": {"input_ids": _count(66), "image_embeds_position_mask": _count(66) <= 64},
    "kyutai_speech_to_text": {"input_ids": _count(LENGTH, 3)},
    "liquid_codec_encoder": {"input_features": (1923, 16)},
    "(mimi|pocket_tts_audio_tokenizer)_decoder": {"latents": (WIDTH, 4)},
    "lxmert": {"visual_feats": (4, 2048), "visual_pos": (4, 4)},
    "molmo2": {"mm_token_type_ids": 0 * _ones(LENGTH)},
    "muse_spark_audio": {"input_values": (3840,)},
    "nemotron3_5_transcribe_audio": {"input_features": (64, 128)},
    "nemotron3_5_transcribe_word_timestamp": {"inputs_embeds": (LENGTH, WIDTH)},
    "omniasr_.*|pe_audio.*|vibevoice_acoustic_tokenizer": {"input_values": (1, 6400)},
    "oneformer": {"task_inputs": _count(77)},
    "patchts(t|mixer)": {"past_values": (32, 1)},
    "perceiver": {"inputs": (LENGTH, WIDTH)},
    "pp_ocrv5_server_rec": {"pixel_values": (3, 96, 64)},
    "qwen3_asr_encoder": {"input_features": (128, 100), "input_features_mask": _ones(100)},
    "sam2": {"pixel_values": (3, 64, 64)},
    "seggpt": dict.fromkeys(["pixel_values", "prompt_pixel_values", "prompt_masks"], (3, 32, 32)),
    "siglip2.*": {"pixel_values": (16, 192), "spatial_shapes": 4 * _ones(2)}
    | {"pixel_attention_mask": _ones(16)},
    "speech_to_text": {"input_features": (64, 80)},
    "speecht5": {"input_values": (LENGTH, WIDTH), "decoder_input_values": (8, WIDTH)},
    "timesfm": {"past_values_padding": 0 * _ones(64), "freq": _ones(1)},
    "timesfm(2_5)?": {"past_values": (64,)},
    "vibevoice_acoustic_tokenizer_decoder": {"hidden_states": (WIDTH, 2)},
    "vibevoice_acoustic_tokenizer_encoder": {"hidden_states": (1, 6400)},
    "video_llama_3_vision": {"merge_sizes": _ones()},
    "vjepa2|videoprism.*|pe_video.*": {"pixel_values_videos": (4, 3, IMAGE, IMAGE)},
    "wav2vec2-bert": {"input_features": (32, 160)},
}

VIT = {"img_size": IMAGE, "patch_size": 8, "embed_dim": WIDTH, "depth": LAYERS, "num_heads": HEADS}
INNER = {"attn_drop_rate": RATE, "proj_drop_rate": RATE}
PATH = {"drop_path_rate": RATE}
MLP = PATH | {"proj_drop_rate": RATE}
ALL = INNER | PATH | {"pos_drop_rate": RATE}
SWIN = {"img_size": IMAGE, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
MAXVIT = PATH | {"img_size": 64, "depths": (1, 1, 2, 1), "embed_dim": (32,) * 4}
MAXVIT |= {"transformer_attn_drop": RATE, "transformer_proj_drop": RATE}
STAGES = {"depths": (1, 1, 2, 1), "dims": (16, 16, 32, 32)}

# A name in capitals is that of a class, for families whose named variants have fixed sizes.
TIMM_OPTIONS = {
    "vit_tiny_patch16_224": VIT | ALL,
    "vit_relpos_small_patch16_224": VIT | INNER | PATH,
    "deit_tiny_distilled_patch16_224": VIT | ALL,
    "deit3_small_patch16_224": VIT | ALL,
    "beit_base_patch16_224": VIT | ALL,
    "eva02_tiny_patch14_224": VIT | ALL,
    "cait_xxs24_224": VIT | ALL,
    "xcit_nano_12_p8_224": VIT | ALL,
    "convit_tiny": VIT | ALL | {"embed_dim": 8, "num_heads": 4, "local_up_to_layer": 1},
    "swin_tiny_patch4_window7_224": SWIN | INNER | PATH,
    "swinv2_tiny_window8_256": SWIN | INNER | PATH,
    "pvt_v2_b0": INNER | PATH | {"depths": (1, 1, 2, 1), "embed_dims": (8, 16, 20, 32)},
    "pit_ti_224": ALL | {"img_size": 64, "base_dims": [8] * 3, "depth": [1, 2, 1]},
    "twins_svt_small": ALL | {"embed_dims": [16] * 4, "depths": [2, 2, 1, 1]},
    "levit_128s": PATH | {"img_size": 64, "embed_dim": (32, 48, 64), "depth": (1, 1, 2)},
    "maxvit_pico_rw_256": MAXVIT,
    "coatnet_nano_rw_224": MAXVIT,
    "mobilevit_xxs": PATH,
    "MlpMixer": MLP | {"img_size": IMAGE, "patch_size": 8, "embed_dim": WIDTH, "num_blocks": 2},
    "MetaFormer": MLP | STAGES,
    "FocalNet": MLP | {"embed_dim": 8, "depths": (1, 1, 2, 1)},
    "convnext_atto": PATH | STAGES,
    "convnextv2_atto": PATH | STAGES,
    "resnet18": PATH | {"channels": (16, 16, 32, 32)},
    "seresnext26d_32x4d": PATH | {"channels": (16, 16, 32, 32), "cardinality": 4},
    "resnetv2_50": PATH | {"layers": (1, 1, 2, 1), "channels": (32, 32, 64, 64)},
    "test_efficientnet": PATH,
    "mobilenetv2_035": PATH,
    "mobilenetv3_small_050": PATH,
    "regnety_002": PATH,
    "test_nfnet": PATH,
    "densenet121": {"proj_drop_rate": RATE, "growth_rate": 8, "block_config": (2, 2, 2)},
    "VGG": {"cfg": [8, "M", 16, 16, "M", 16, "M"], "mlp_ratio": 0.01},
    "inception_next_atto": PATH | STAGES,
}
TIMM = [f"timm/{name}" for name in TIMM_OPTIONS]


def _matches(table, name):
    return [entry for pattern, entry in table.items() if re.fullmatch(pattern, name)]


def _limit(value, most):
    if isinstance(value, list | tuple):
        return type(value)(_limit(entry, most) for entry in value)
    return min(value, most) if type(value) is int and most else value


def _shrink(key, value, layers):
    listed = isinstance(value, list | tuple)
    if fixed := _matches(FIXED, key):
        return fixed[0]
    if key == "initializer_range" and value:
        return max(value, 0.02)
    if RATES.fullmatch(key) and not isinstance(value, bool | str):
        return [RATE] * len(value) if listed else RATE
    if key.endswith(("_id", "token_index")) and type(value) is int and value >= VOCABULARY:
        return VOCABULARY - 3 - value % 61  # Above those that `_ids` draws.
    if listed and len(value) == layers > 4:  # One entry a layer. Keep two kinds if there are two.
        value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
    return _limit(value, next(iter(_matches(SMALL, key)), None))


def _tiny(config, given=()):
    """A small config of the same class, made by its constructor so that it derives the rest."""
    fields, wanted = {}, {}
    for entry in [*_matches(CONFIGS, config.model_type), given]:
        wanted.update(copy.deepcopy(entry))
    declared = {field.name: field.type for field in dataclasses.fields(config)}
    layers = getattr(config, "num_hidden_layers", 0)
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[key] = _tiny(value, wanted.pop(key, ()))
        elif key == "_out_indices":
            by_layer = "num_hidden_layers" in declared
            fields["out_indices"] = sorted(set(_limit(value, LAYERS))) if by_layer else value
        elif key in declared and not key.startswith("_"):
            fields[key] = _shrink(key, value, layers if type(layers) is int else 0)
        elif RATES.fullmatch(key):
            fields[key] = _shrink(key, value, 0)
    # A few rates are declared as int, and the constructor would refuse a fraction for them.
    late = {key: fields.pop(key) for key in declared if declared[key] is int and RATES.match(key)}
    small = type(config)(**fields | wanted)
    vars(small).update(late)
    if small.model_type == "t5gemma":
        small.decoder.use_cache = False  # The constructor turns it on.
    return small


def _first(config, *keys, default=None):
    return next((value for key in keys if (value := getattr(config, key, None))), default)


def _images(config, takes):
    config = _first(config, "vision_config", default=config)
    if grid := next((key for key in takes if key in ("grid_thw", "image_grid_thw")), None):
        frames = _first(config, "temporal_patch_size", "patch_temporal", default=1)
        key = "pixel_values" if "pixel_values" in takes else "hidden_states"
        patches = torch.randn(BATCH * 16, 3 * frames * config.patch_size**2)
        return {key: patches, grid: torch.tensor([[1, 4, 4]] * BATCH)}
    size = _first(config, "image_size", default=IMAGE)
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return {"pixel_values": _floats(*frames, _first(config, "num_channels", default=3), *size)}


def _sounds(config, takes):
    config = _first(config, "encoder_config", "audio_config", default=config)
    bins = _first(config, "num_mel_bins", default=80)
    frames = 2 * _first(config, "max_source_positions", default=0)
    inputs = {"input_features": _floats(bins, frames) if frames else _floats(64, bins)}
    masks = ("input_features_mask", "feature_attention_mask")
    return inputs | {key: _ones(frames or 64) for key in masks if key in takes}


def _with_media(model, takes, kind):
    """Text that starts with a placeholder for each vector that the image or sound becomes."""
    token = getattr(model.config, f"{kind}_token_id")
    inputs = (_images if kind == "image" else _sounds)(model.config, takes)
    if "pixel_attention_mask" in takes:  # These take several images for each text.
        inputs["pixel_values"] = inputs["pixel_values"][:, None]
    if "image_sizes" in takes and model.config.vision_config.model_type == "pixtral":
        inputs["image_sizes"] = IMAGE * _ones(2)
    with torch.no_grad():
        features = getattr(model, f"get_{kind}_features")(**inputs, return_dict=True).pooler_output
    count = sum(part.numel() // part.shape[-1] for part in features) // BATCH
    ids = torch.cat([token * _ones(count), _ids()], dim=1)
    if "mm_token_type_ids" in takes:
        inputs["mm_token_type_ids"] = (ids == token).int()
    return inputs | {"input_ids": ids}


def _inputs(name, model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    main, inputs = model.main_input_name, {}
    if not isinstance(main, str) or main not in takes:
        main = next(iter(takes))
    if "input_ids" in takes:
        inputs["input_ids"] = _ids()
    kind = "image" if "pixel_values" in takes else "audio"
    key = "pixel_values" if kind == "image" else "input_features"
    if inputs and main != key and hasattr(config, f"{kind}_token_id"):
        if key in takes and name not in TEXT_ONLY.split():
            inputs = _with_media(model, takes, kind)
    elif "pixel_values" in takes or "grid_thw" in takes:
        inputs |= _images(config, takes)
    elif main == "input_features":
        inputs |= _sounds(config, takes)
    elif main == "input_values":
        channels = [1] if _first(config, "codebook_size", "audio_channels") else []
        inputs[main] = _floats(*channels, 4000)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = _ids(8)
    for more in _matches(INPUTS, name):
        for key, value in more.items():
            inputs[key] = _floats(*value) if isinstance(value, tuple) else value.clone()
    return inputs


def build(name):
    """The model, in eval mode, and keyword arguments to call it with. The same each time."""
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # GPT-Neo seeks kernels.
    with offline, torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        if name in TIMM:
            name = name.removeprefix("timm/")
            model = getattr(timm.models, name)(num_classes=10, drop_rate=RATE, **TIMM_OPTIONS[name])
            size = TIMM_OPTIONS[name].get("img_size", 64)
            inputs = {"x": _floats(3, size, size)}
        else:
            config = _tiny(transformers.AutoConfig.for_model(name))
            model = transformers.AutoModel.from_config(config, dtype=torch.float32)
            inputs = _inputs(name, model.eval())
        for key, weight in model.named_parameters():
            if not key.endswith("bias") and weight.is_floating_point() and not weight.any():
                torch.nn.init.normal_(weight, std=0.02)  # Zeros would hide all that feeds them.
    return model.eval(), inputs


def output_of(result):
    """The main floating-point tensor in what a model returned, or None if there is none."""
    if isinstance(result, torch.Tensor):
        return result if result.is_floating_point() and result.ndim else None
    if isinstance(result, Mapping):
        main = ["last_hidden_state", "logits", "logits_per_image", "audio_values"]
        main += ["language_model_outputs", "multimodal_embeddings"]
        result = [*map(result.get, main), *result.values()]
    if isinstance(result, list | tuple):
        return next((found for found in map(output_of, result) if found is not None), None)
    return None

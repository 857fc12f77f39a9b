"""A tiny version of any architecture, made by shrinking its default config, and its loss in plain transformers."""

import re

import torch
import transformers as tf
from transformers.models.auto import modeling_auto as auto

LAYERS = 4
SIZES = {
    r"(.*_)?(hidden_size|embed_dim)|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim|lru_width": 32,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|n_inner|dff": 48,
    r"(num_|n_|encoder_|decoder_)(attention_|key_value_|kv_)?heads?|num_global_key_value_heads": 2,
    r"(global_|attention_)?head_dim|d_kv|v_head_dim|kv_channels|(q|kv)_lora_rank|hidden_size_per_layer_input": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|linear_(key|value)_head_dim|(mamba_d_|ssm_)?state(_size)?|mamba_d_state": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|linear_num_(key|value)_heads|mamba_(n|num)_heads": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k|depth|(en|de)coder_layers|num_decoder_layers": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_hidden_layers|num_layers|n_layers?": LAYERS,
    r"mamba_d_head|mamba_head_dim|(mamba_)?chunk_size": 16,
    r"mamba_d_ssm": 64,
    r"num_kv_shared_layers": 0,
    r"vocab_size(_per_layer_input)?": 384,
}
TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
# What shrinking alone would leave inconsistent, or without one of its kinds of layer.
OWN = {
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3], "mamba_headdim": 8}
    | {"attention_hidden_size": 64, "attention_head_dim": 32},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}


def shrunk(config):
    """The settings of a config and of those inside it."""
    settings = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in list(settings.items()):
        if key in config.sub_configs and value:
            settings[key] = shrunk(getattr(config, key))
        elif key in TOKENS:
            settings[key] = TOKENS[key]
        elif type(value) is int and value > 0:
            settings[key] = next((size for names, size in SIZES.items() if re.fullmatch(names, key)), value)
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            other = next((kind for kind in value if kind != value[0]), value[0])
            settings[key] = [value[0], other] * (LAYERS // 2)
    if settings.get("qk_rope_head_dim") and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    for derived in ("qk_head_dim", "per_layer_config", "transformers_version"):
        settings.pop(derived, None)
    for rope in filter(None, [settings.get("rope_parameters")]):
        if "mrope_section" in rope or re.search("_vl|qwen3_5|glm4v|glm_ocr", config.model_type):
            rope |= {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    return settings | OWN.get(config.model_type, {})


def auto_class(family):
    if family in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return tf.AutoModelForImageTextToText
    is_seq2seq = family in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return tf.AutoModelForSeq2SeqLM if is_seq2seq else tf.AutoModelForCausalLM


def tiny_config(family):
    towers = {"vision_config": {}} if family == "gemma4" else {}  # By default it has none.
    return tf.AutoConfig.for_model(**shrunk(tf.AutoConfig.for_model(family, **towers)) | {"model_type": family})


def save_family(folder, family, tokenizer=None):
    torch.manual_seed(0)
    auto_class(family).from_config(tiny_config(family), dtype=torch.float32).save_pretrained(folder)
    (tokenizer or tf.ByT5Tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_loss(model, rows):
    """The mean over the answers' tokens. Each row goes through alone, so that no padding plays a part."""
    tokenizer, losses = tf.ByT5Tokenizer(), []
    for row in rows:
        answer = torch.tensor([tokenizer(row["answer"]).input_ids])
        if model.config.is_encoder_decoder:
            logits = model(**tokenizer(row["text"], return_tensors="pt"), labels=answer).logits
        else:
            prompt = tokenizer(row["text"] + "\n", add_special_tokens=False, return_tensors="pt").input_ids
            ids = torch.cat([prompt, answer], 1)
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[:, prompt.size(1) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits[0], answer[0], reduction="none"))
    return torch.cat(losses).mean().item()

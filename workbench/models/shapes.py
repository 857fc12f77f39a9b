"""The configs of well-known large models, so that they can be planned for with no network and no licence."""

from typing import Any


def _t5(kind: str, vocabulary: int, width: int, inner: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": kind, "vocab_size": vocabulary, "d_model": width, "d_ff": inner, "num_heads": heads, "d_kv": 64,
        "num_layers": 24, "num_decoder_layers": 24, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False,
        "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0,
    }  # fmt: skip


def _llama(width: int, inner: int, layers: int, positions: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama", "vocab_size": 128256, "hidden_size": width, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": positions, "tie_word_embeddings": tied, "bos_token_id": 128000,
        "eos_token_id": 128001,
    }  # fmt: skip


_T5_11B = {"d_kv": 128, "feed_forward_proj": "relu", "tie_word_embeddings": True}
_M2M100 = {
    "model_type": "m2m_100", "vocab_size": 128112, "d_model": 1024, "encoder_ffn_dim": 4096, "decoder_ffn_dim": 4096,
    "encoder_attention_heads": 16, "decoder_attention_heads": 16, "encoder_layers": 12, "decoder_layers": 12,
}  # fmt: skip
_QWEN = {
    "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
    "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 32768,
    "tie_word_embeddings": False, "bos_token_id": 151643, "eos_token_id": 151645,
}  # fmt: skip
_QWEN_EXPERTS = {
    "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "num_key_value_heads": 4,
    "max_position_embeddings": 40960, "tie_word_embeddings": False, "bos_token_id": 151643, "eos_token_id": 151645,
}  # fmt: skip

SHAPES = {
    "google/flan-t5-xl": _t5("t5", 32128, 2048, 5120, 32),
    "google/mt5-large": _t5("mt5", 250112, 1024, 2816, 16),
    "google/mt5-xl": _t5("mt5", 250112, 2048, 5120, 32),
    "google-t5/t5-11b": _t5("t5", 32128, 1024, 65536, 128) | _T5_11B,
    "facebook/m2m100_418M": _M2M100,
    "openai-community/gpt2-xl": {"model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25},
    "meta-llama/Llama-3.2-1B": _llama(2048, 8192, 16, 131072, tied=True),
    "meta-llama/Meta-Llama-3-8B": _llama(4096, 14336, 32, 8192, tied=False),
    "meta-llama/Meta-Llama-3-70B": _llama(8192, 28672, 80, 8192, tied=False) | {"num_attention_heads": 64},
    "Qwen/Qwen2.5-7B-Instruct": _QWEN,
    "Qwen/Qwen3-30B-A3B": _QWEN_EXPERTS,
}
_SHORT_NAMES = {"t5-11b": "google-t5/t5-11b", "gpt2-xl": "openai-community/gpt2-xl"}


def shipped_shape(name: str) -> dict[str, Any] | None:
    shape = SHAPES.get(_SHORT_NAMES.get(name, name))
    return shape and dict(shape)

"""Optional: language codes for M2M100, mBART and NLLB."""

from ..config import Config
from ..kinds import Model, Tokenizer


def set_languages(cfg: Config, tokenizer: Tokenizer) -> None:
    tokenizer.src_lang, tokenizer.tgt_lang = cfg.source_language, cfg.target_language
    # Saved with the tokenizer, so that it loads ready for this pair.
    tokenizer.init_kwargs |= {"src_lang": cfg.source_language, "tgt_lang": cfg.target_language}


def force_target_language(model: Model, tokenizer: Tokenizer) -> None:
    """An answer must open with the target language's code. The first mBART has it at the end, and starts from it."""
    first, *_, last = tokenizer(text_target="").input_ids
    if first == tokenizer.eos_token_id:
        model.generation_config.decoder_start_token_id = last
    else:
        model.generation_config.forced_bos_token_id = first

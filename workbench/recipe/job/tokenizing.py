"""The tokenizer, and the text that it is given."""

from transformers import AutoTokenizer, ByT5Tokenizer

from ..choices import chosen
from ..common import Columns, Model, Tokenizer
from .config import Config


def build_tokenizer(cfg: Config) -> Tokenizer:
    if chosen.byte_tokenizer:
        # It makes a token of each byte of UTF-8, and needs no files.
        tokenizer: Tokenizer = ByT5Tokenizer()
    else:
        options = {"revision": cfg.revisions.get(cfg.tokenizer), "trust_remote_code": cfg.trust_remote_code}
        tokenizer = AutoTokenizer.from_pretrained(cfg.tokenizer, **options)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if chosen.languages:
        tokenizer.src_lang, tokenizer.tgt_lang = cfg.source_language, cfg.target_language
        # These are saved with the tokenizer, so that it loads ready for this pair of languages.
        tokenizer.init_kwargs |= {"src_lang": cfg.source_language, "tgt_lang": cfg.target_language}
    if chosen.chat_template not in ("", "model"):
        tokenizer.chat_template = cfg.chat_template
    if chosen.dated_template:
        tokenizer.template_date = cfg.template_date
    return tokenizer


def force_target_language(model: Model, tokenizer: Tokenizer) -> None:
    """An answer must open with the target language's code. The first mBART has it at the end, and starts from it."""
    first, *_, last = tokenizer(text_target="").input_ids
    if first == tokenizer.eos_token_id:
        model.generation_config.decoder_start_token_id = last
    else:
        model.generation_config.forced_bos_token_id = first


def cut_start(tokenizer: Tokenizer, ids: list[int], count: int) -> list[int]:
    """Remove so many tokens from the start, but not the BOS token, without which many models fail."""
    kept = int(ids[:1] == [tokenizer.bos_token_id])
    return ids[:kept] + ids[kept + max(count, 0) :]


def text_blocks(rows: Columns, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Join the lines and cut them into blocks of tokens. A single token that is left over holds nothing to predict."""
    ids = tokenizer("".join(rows["text"]), add_special_tokens=False, verbose=False).input_ids
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]

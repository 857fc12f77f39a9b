"""The tokenizer, and the text that it is given."""

import re

from transformers import AutoTokenizer, ByT5Tokenizer

from ..choices import chosen
from ..common import Columns, Model, Tokenizer
from .config import Config

# For a tokenizer that has no chat template of its own. It is saved with the model.
PLAIN_CHAT_TEMPLATE = (
    "{{ 'tools:\\n' + tools | tojson + '\\n' if tools else '' }}{% for m in messages %}{{ m.role + ':\\n' }}"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content else '' }}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ (eos_token if m.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt else '' }}"
)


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
    if chosen.chat_template == "plain":
        tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    elif chosen.chat_template == "file":
        tokenizer.chat_template = cfg.chat_template
    return tokenizer


def stop_tokens(cfg: Config, tokenizer: Tokenizer) -> list[str]:
    if unknown := [token for token in cfg.stop_tokens if token not in tokenizer.added_tokens_encoder]:
        raise ValueError(f"This tokenizer has no token {unknown[0]}. Set --stop-tokens to those of its chat template.")
    return cfg.stop_tokens or [tokenizer.eos_token]


def stop_as_trained(cfg: Config, model: Model, tokenizer: Tokenizer) -> None:
    """A base model's generation config lacks the token that ends a turn in its chat template."""
    own, trained = model.generation_config.eos_token_id, tokenizer.convert_tokens_to_ids(stop_tokens(cfg, tokenizer))
    own = own if isinstance(own, list) else [] if own is None else [own]
    if not set(trained) <= set(own):
        model.generation_config.eos_token_id = list(dict.fromkeys(trained + own))


def force_target_language(model: Model, tokenizer: Tokenizer) -> None:
    """An answer must open with the target language's code. The first mBART has it at the end, and starts from it."""
    first, *_, last = tokenizer(text_target="").input_ids
    if first == tokenizer.eos_token_id:
        model.generation_config.decoder_start_token_id = last
    else:
        model.generation_config.forced_bos_token_id = first


def input_texts(cfg: Config, rows: Columns) -> list[list[str]]:
    """What the model reads of each row: one list of texts, or two for a pair."""
    if chosen.prompt_template:
        # Each {column} is replaced in one sweep, so other braces, in the prompt or in the data, stay as they are.
        slots = re.compile("|".join(re.escape("{" + name + "}") for name in rows))

        def fill(index: int) -> str:
            return slots.sub(lambda slot: rows[slot[0][1:-1]][index], cfg.prompt)

        return [[fill(index) for index in range(len(next(iter(rows.values()))))]]
    else:
        prefix = cfg.prompt + " " if cfg.prompt[-1:].strip() else cfg.prompt
        return [[prefix + text for text in rows[cfg.text[0]]], *(rows[name] for name in cfg.text[1:])]


def text_blocks(rows: Columns, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Join the lines and cut them into blocks of tokens. A single token that is left over holds nothing to predict."""
    ids = tokenizer("".join(rows["text"]), add_special_tokens=False, verbose=False).input_ids
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]

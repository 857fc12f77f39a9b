"""Runs in the helper. It loads the job's tokenizer, and checks it against the model."""

from types import SimpleNamespace
from typing import Any

from ...errors import RefusalError, UserError, hub_gist
from ...models.architecture import vocabulary_of
from ...models.overrides import text_configs
from ...models.shapes import shipped_shape
from ...script.execute import load_code
from ...script.job import Job
from ..problems import Problem


def open_tokenizer(job: Job, config: Any, problems: list[Problem]) -> Any:
    """None for a well-known model's tokenizer that is out of reach: the script may be for a machine that has it."""
    spec, name = job.spec, job.spec.tokenizer or job.spec.model
    as_bytes = {"tokenizer": "bytes"} if spec.init == "random" else {}
    try:
        tokenizer = load_tokenizer(job, languages=False)  # The language codes are checked first.
        # Given a folder with only a config, transformers makes a tokenizer with no vocabulary, and does not complain.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no vocabulary")
    except Exception as error:
        reason = hub_gist(error)
        if shipped_shape(name):
            message = (
                f"This machine cannot download {name}, so the plan is based on its known shape alone. "
                "To train it here, check the network; a gated model needs `hf auth login`."
            )
            problems.append(Problem("error", message, only_here=True))
            return None
        message = f"Cannot load a tokenizer from {name!r} ({reason}). Set tokenizer to a hub name, a folder or bytes."
        raise RefusalError(message, **as_bytes) from None
    if tokenizer.pad_token_id is None or (tokenizer.eos_token_id is None and job.task.writes_text):
        raise UserError(f"The tokenizer {name!r} has no end token. Choose another tokenizer.")
    _check_size(job, tokenizer, vocabulary_of(config), problems)
    return _with_languages(job, tokenizer)


def _check_size(job: Job, tokenizer: Any, vocabulary: int, problems: list[Problem]) -> None:
    """A model's tokenizer may end in added tokens that it has no rows for, such as Gemma 3 1B's token for images."""
    spec, beyond = job.spec, range(vocabulary, len(tokenizer))
    if not beyond:
        return
    message = f"The tokenizer has {len(tokenizer):,} tokens and the model only {vocabulary:,}."
    if spec.init == "random":
        overrides = spec.model_overrides | {"vocab_size": len(tokenizer)}
        raise RefusalError(f"{message} Raise vocab_size in model_overrides.", model_overrides=overrides)
    added, in_every_row = tokenizer.added_tokens_decoder, {*tokenizer("a").input_ids, tokenizer.eos_token_id}
    if any(index not in added or index in in_every_row for index in beyond):
        if spec.tokenizer and spec.tokenizer != spec.model:
            raise RefusalError(f"{message} Use the model's own tokenizer.", tokenizer=None)
        raise UserError(f"{message} Set tokenizer to the one that the model was trained with.")
    names = ", ".join(str(added[index]) for index in beyond[:3]) + f" and {len(beyond) - 3:,} more" * (len(beyond) > 3)
    problems.append(Problem("note", f"The model has no embedding for the tokenizer's {names}, which no row may use."))


def load_tokenizer(job: Job, languages: bool) -> Any:
    code = load_code(job, "job.tokenizing.build_tokenizer", languages=languages)
    return code.build_tokenizer(code.Config())


def _with_languages(job: Job, tokenizer: Any) -> Any:
    codes = [job.spec.source_language, job.spec.target_language]
    if not hasattr(tokenizer, "tgt_lang") or job.task.labels_per != "target token":
        if any(codes):
            message = "This model takes no language codes. Unset them, and name the languages in the prompt."
            raise RefusalError(message, source_language=None, target_language=None)
        return tokenizer
    known = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens)
    for key, language in zip(("source_language", "target_language"), codes, strict=True):
        if language not in known:
            near = [code for code in known if language and code.startswith(language[:2])] or known[-3:]
            raise UserError(
                f"This model needs {key} as one of its codes, such as {', '.join(near[:3])}; not {language!r}."
            )
    return load_tokenizer(job, languages=True)


def token_ids(job: Job, config: Any, tokenizer: Any) -> dict[str, Any]:
    """The special tokens in which the config must follow the tokenizer."""
    wanted, text = {}, config.get_text_config()
    if tokenizer is None:
        ids = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        tokenizer = SimpleNamespace(**ids)
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token_id = tokenizer.eos_token_id
    if job.spec.init == "random" and job.spec.tokenizer:
        wanted = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id") if hasattr(text, key)}
    padding = tokenizer.pad_token_id
    if padding is not None and padding >= vocabulary_of(config):  # It was added later, and has no embedding.
        padding = tokenizer.eos_token_id
    if config.is_encoder_decoder and text is not config and wanted.get("bos_token_id", 0) is None:
        wanted["bos_token_id"] = padding  # T5Gemma's decoder cannot start without one.
    if job.task.needs_pad_token or (wanted and getattr(text, "pad_token_id", None) is not None):
        wanted["pad_token_id"] = padding
    if job.task.labels_per == "target token" and getattr(config, "decoder_start_token_id", None) is None:
        # T5Gemma starts from its decoder's BOS token.
        start = None if text is config else wanted.get("bos_token_id", getattr(text, "bos_token_id", None))
        wanted["decoder_start_token_id"] = padding if start is None else start

    def differs(key: str) -> bool:
        found = [getattr(part, key) for part in text_configs(config) if hasattr(part, key)]
        return any(value != wanted[key] for value in found or [None])

    return {key: value for key, value in wanted.items() if differs(key)}

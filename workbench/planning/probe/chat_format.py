"""Runs in the helper. It chooses the job's chat template, and finds the tokens that end an answer in it."""

import json
import time
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ...data.describe import describe
from ...data.facts import DataFacts
from ...errors import RefusalError, gist
from ...models.facts import Architecture
from ...models.shapes import shipped_shape
from ...recipe.runtime.readers.rows import convert_records
from ...script.chat_format import PLAIN_CHAT_TEMPLATE, ChatFormat
from ...script.job import Job
from ...spec import Spec
from ...tasks import TASKS
from ..problems import Problem
from ..rules.task import stand_in_data
from .tokenizers import load_tokenizer

QUESTION, ANSWER = "\ue001", "\ue002"  # No template writes these, so they show where it puts each turn.
ASKED = [{"role": "user", "content": QUESTION}]
ANSWERED = [*ASKED, {"role": "assistant", "content": ANSWER}]
CALL = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"at": "this"}}}
TOOL = {"type": "function", "function": {"name": "look", "description": "", "parameters": {"properties": {}}}}
ROWS_TRIED = 1000  # For whether the text is already formatted. In later prompts, the check finds the tokens.


def describe_for_model(spec: Spec, architecture: Architecture) -> tuple[Spec, DataFacts]:
    """The data as this model's chat template takes it. Formatted prompts get a spec that keeps them as they are."""
    tokenizer, has_template = None, _is_known_chat_model(spec)
    if architecture.kind != "encoder":
        with suppress(Exception):  # Opening it for the job says what is wrong with it.
            tokenizer = load_tokenizer(Job(spec, stand_in_data(spec, architecture)), languages=False)
            has_template = bool(tokenizer.chat_template or _processor_template(spec, architecture.multimodal))
    data = describe(spec, architecture.kind, has_template)
    is_open = data.layout == "answers" and not spec.prompt and spec.chat_template in ("auto", False)
    if is_open and _is_formatted(data, tokenizer):
        prompt = "".join("{" + column + "}" for column in data.text)
        spec = spec.replace(task=data.task, text=data.text, target=data.target, prompt=prompt)
        data = describe(spec, architecture.kind, has_template)
    return spec, data


def _processor_template(spec: Spec, multimodal: str) -> str:
    """Some multimodal models keep their template in a file that only their processor reads."""
    with suppress(OSError):
        if multimodal and (path := cached_file(spec.tokenizer or spec.model, "chat_template.json")):
            return json.loads(Path(path).read_bytes())["chat_template"]
    return ""


def _is_known_chat_model(spec: Spec) -> bool:
    """For a well-known model whose tokenizer is out of reach here."""
    name = spec.tokenizer or spec.model
    return bool(shipped_shape(name)) and "Instruct" in name


def settle_chat_format(job: Job, tokenizer: Any, problems: list[Problem]) -> ChatFormat:
    """This also gives the tokenizer the job's template."""
    spec, has_own = job.spec, bool(tokenizer.chat_template) if tokenizer else _is_known_chat_model(job.spec)
    if not job.data.templated:
        if _is_formatted(job.data, tokenizer):
            whole = " Every token is trained, also the user's turns." * (job.data.layout != "answers")
            whole *= not job.task.takes_pairs
            problems.append(Problem("note", f"The text is already in the model's chat format, and is kept so.{whole}"))
            return ChatFormat(stop_tokens=_unless_usual(find_stop_tokens(tokenizer), tokenizer))
        return ChatFormat()
    if isinstance(spec.chat_template, str) and spec.chat_template != "auto":
        chosen = ChatFormat("file", _read_template(spec.chat_template))
    elif has_own and spec.chat_template is not False:
        chosen = ChatFormat("model")
    elif spec.chat_template is not False and (text := _processor_template(spec, job.multimodal)):
        chosen = ChatFormat("processor", text)
    else:
        chosen = ChatFormat("plain", PLAIN_CHAT_TEMPLATE)
    if tokenizer is None or chosen.source == "plain":
        return chosen
    tokenizer.chat_template = chosen.text or tokenizer.chat_template
    try:
        stops = find_stop_tokens(tokenizer)
    except Exception as error:  # A template may raise anything.
        raise RefusalError(
            f"The chat template fails on a question and its answer: {gist(error).rstrip('.')}. "
            "Set chat_template to another template's file, or to false for a plain one.",
            chat_template=False,
        ) from None
    if not stops:
        message = (
            f"No special token ends an answer in the chat template, so {tokenizer.eos_token} is trained after each."
        )
        problems.append(Problem("warning", message))
    today = time.strftime("%Y-%m-%d") * ("strftime_now" in str(tokenizer.chat_template))
    return ChatFormat(chosen.source, chosen.text, _unless_usual(stops, tokenizer), today)


def _unless_usual(stops: list[str], tokenizer: Any) -> list[str]:
    """Where the end token serves, the script also takes another model's tokenizer."""
    return [] if stops == [tokenizer.eos_token] else stops


def _read_template(name: str) -> str:
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not in UTF-8"
        message = f"Cannot read the chat template {name!r:.200}: {reason}. Give a Jinja file, or auto, true or false."
        raise RefusalError(message, chat_template="auto") from None
    if "messages" not in text or "{%" not in text or Path(name).suffix == ".json":
        message = f"{name} is not a chat template. Give a Jinja file that loops over `messages`, and nothing else."
        raise RefusalError(message, chat_template="auto")
    return text


def _render(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def _special_tokens(tokenizer: Any, text: str) -> list[str]:
    """Some tokenizers list runs of white space among their added tokens."""
    added, ids = tokenizer.added_tokens_decoder, tokenizer(text, add_special_tokens=False).input_ids
    return [str(added[i]) for i in ids if i in added and i != tokenizer.unk_token_id and str(added[i]).strip()]


def find_stop_tokens(tokenizer: Any) -> list[str]:
    """The token that ends an answer, and any other that ends a tool call. Empty if the template writes none."""
    last = _special_tokens(tokenizer, _render(tokenizer, ANSWERED).partition(ANSWER)[2])
    if not last:
        return []
    # Phi-3 closes the whole conversation with a further token, and some templates always open the next answer.
    within = _render(tokenizer, [*ANSWERED, *ASKED], add_generation_prompt=True).partition(ANSWER)[2]
    opener = _render(tokenizer, ASKED, add_generation_prompt=True).partition(QUESTION)[2].partition(last[0])[2]
    shared = commonprefix([last, _special_tokens(tokenizer, within)])  # noqa: RUF071
    closing = [token for token in shared if token not in opener] or last[:1]
    stops = [tokenizer.eos_token if tokenizer.eos_token in closing else closing[-1]]
    with suppress(Exception):  # Many templates take no tools.
        called = _render(tokenizer, [*ASKED, {"role": "assistant", "content": "", "tool_calls": [CALL]}], tools=[TOOL])
        ending = called.rpartition("this")[2].rstrip()
        if stops[0] not in ending and "this" in called.partition(QUESTION)[2]:
            stops += [token for token in _special_tokens(tokenizer, ending)[-1:] if ending.endswith(token)]
    return stops


def _is_formatted(data: DataFacts, tokenizer: Any) -> bool:
    """Whether the rows' text already holds what the model's template puts between a question and its answer."""
    if not (TASKS[data.task].is_causal and data.train.location) or tokenizer is None or not tokenizer.chat_template:
        return False
    try:
        prompt, whole = _render(tokenizer, ASKED, add_generation_prompt=True), _render(tokenizer, ANSWERED)
    except Exception:  # Only a job that uses the template is refused for it.
        return False
    between = commonprefix([text.partition(QUESTION)[2] for text in (prompt, whole)]).partition("<think>")[0].strip()  # noqa: RUF071
    rows = islice(convert_records(data.train.location, data.train.dialect), min(data.train.rows or 1, ROWS_TRIED))
    texts = (row[name] for _, row in rows for name in data.text)
    return bool(_special_tokens(tokenizer, between)) and any(between in text for text in texts)

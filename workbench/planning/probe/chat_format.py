"""Runs in the helper. It chooses the job's chat template, and finds the tokens that end an answer in it."""

from typing import Any

from ...models.facts import Architecture
from ...script.chat_format import ChatFormat
from ...script.job import Job
from ...spec import Spec
from ..problems import Problem


def has_chat_template(spec: Spec, architecture: Architecture) -> bool:
    return False


def settle_chat_format(job: Job, tokenizer: Any, problems: list[Problem]) -> ChatFormat:
    return ChatFormat("model" if job.data.templated else "")

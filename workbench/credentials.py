"""Keeping tokens and keys out of settings, which end up in scripts, logs and run folders."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import UserError

_IN_TEXT = re.compile(
    r"\w://[^/\s@:]*:[^/\s@]+@|https?://[^/\s@]+@"
    r"|\w://\S*[?&][\w-]*(token|key|secret|password|signature|credential|sig)=[^&\s]"
    r"|(^|,)[A-Z_]+_(TOKEN|API_KEY|ACCESS_KEY|SECRET|PASSWORD)=[^,\s]",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_[A-Za-z0-9]{36,})\b")
_SECRET_NAME = re.compile(
    r"(^|[_-])(api|access|account|auth|private|secret)[_-]?(key|token)|(^|_)(secret|password|credentials?)$"
    r"|^((hf|hub|bearer|session)_)?token$|^authorization$",
    re.IGNORECASE,
)
# These keys hold column names, labels and prose, which may contain any text.
FREE_TEXT = {"prompt", "text", "target", "labels", "dialects", "sheet"}
ADVICE = {
    "logger_options": "Loggers read credentials from the environment, as in WANDB_API_KEY or MLFLOW_TRACKING_TOKEN",
    "sync_path": "Put it in the environment, as in AWS_SECRET_ACCESS_KEY, or in fsspec's ~/.config/fsspec/conf.json",
    "model": "Run `hf auth login`, or set HF_TOKEN",
    "model_overrides": "Run `hf auth login`, or set HF_TOKEN",
    "slurm_options": "The Slurm job inherits your environment, so set it there",
}
DEFAULT_ADVICE = "Put it in the environment or in ~/.netrc, or download the file first"


def credential_problems(settings: Mapping[str, Any]) -> Iterator[str]:
    """A message for each setting that holds a credential. No message repeats the value."""
    for key, value in settings.items():
        if key == "test" and isinstance(value, Mapping):
            value = list(value.values())  # A test set may have any name, even one like `secret`.
        if key not in FREE_TEXT and _holds_credential(key, value):
            advice = ADVICE.get(key, DEFAULT_ADVICE)
            yield f"{key} holds a password, token or key, which would be written into the script and the run. {advice}."


def refuse_credentials(settings: Mapping[str, Any]) -> None:
    if problems := list(credential_problems(settings)):
        raise UserError("\n".join(problems))


def refuse_token_in(script: str) -> None:
    if match := _TOKEN.search(script):
        line = script.count("\n", 0, match.start()) + 1
        raise UserError(
            f"Line {line} of the script holds a token or key, which would be copied into the run. "
            "Read it from the environment, as in os.environ['HF_TOKEN']."
        )


def _holds_credential(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_holds_credential(str(entry), item) for entry, item in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_credential(name, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    return bool(_SECRET_NAME.search(name) or _IN_TEXT.search(value) or _TOKEN.search(value))

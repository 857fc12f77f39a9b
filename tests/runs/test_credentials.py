from pathlib import Path

import pytest

from workbench import Run, launch, sweep
from workbench.credentials import credential_problems
from workbench.errors import UserError


@pytest.mark.parametrize(
    "settings",
    [
        {"train": "https://me:hunter2@127.0.0.1/rows.csv"},
        {"train": "https://hunter2@127.0.0.1/rows.csv"},
        {"test": {"de": "https://127.0.0.1/de.csv?a=1&X-Amz-Signature=hunter2"}},
        {"sync_path": "s3://AKIA:hunter2@bucket/run"},
        {"logger_options": {"api_key": "hunter2"}},
        {"logger_options": {"settings": {"tracking_uri": "postgresql://me:hunter2@127.0.0.1/db"}}},
        {"model_overrides": {"token": "hunter2"}},
        {"slurm_options": {"export": "ALL,HF_TOKEN=hunter2"}},
    ],
)
def test_a_credential_is_refused_with_advice_and_never_repeated(settings):
    for start in (launch, lambda spec: sweep(spec, {"seed": [1, 2]})):
        with pytest.raises(UserError, match=f"^{next(iter(settings))} holds a password, token or key") as refusal:
            start(settings)
        assert "hunter2" not in str(refusal.value)
    assert not Path("runs").exists()


def test_a_url_to_watch_is_refused_if_it_holds_a_credential():
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY"):
        Run("s3://me:hunter2@bucket/run")


def test_values_that_only_resemble_credentials_are_accepted():
    settings = {
        "train": "org/data:subset@train",
        "validation": "hf://datasets/org/data@main/rows.csv?download=true",
        "test": {"secret": "abfs://container@account/rows.csv"},
        "sync_path": "sftp://me@host:22/runs",
        "prompt": "Is https://me:pw@example.org phishing? {text}",
        "model_overrides": {"pad_token_id": 0, "eos_token": "</s>"},
        "logger_options": {"project": "keys", "experiment_key": "abc"},
    }
    assert list(credential_problems(settings)) == []

"""A model that comes with code of its own."""

import json
import shutil
from pathlib import Path

import pytest
from support.jobs import train_all, two_ranks

from workbench import Run, Spec, export, plan
from workbench.errors import UserError

CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({marker!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_it_runs_only_when_chosen_and_is_saved_with_the_model(tiny, rows_file, tmp_path):
    model, marker = Path(shutil.copytree(tiny["gpt2"], tmp_path / "own")), tmp_path / "ran"
    (model / "own.py").write_text(CODE.format(marker=str(marker)))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    spec = Spec(
        model=model, train=rows_file(24), text="text", target="", strategy="fsdp", devices=two_ranks(), dropout=0
    )
    spec = spec.replace(max_length=32, compile=False)
    assert "set trust_remote_code = true" in plan(spec).errors[0].message
    assert not marker.exists()

    specs = {"trusted": spec.replace(trust_remote_code=True), "plain": spec.replace(model=tiny["gpt2"])}
    results = train_all(tmp_path, specs, ranks=2)
    assert results["trusted"].series("loss") == pytest.approx(results["plain"].series("loss"))
    assert (results["trusted"].model / "own.py").exists()
    assert "trust_remote_code=True" in (results["trusted"].model / "README.md").read_text()
    assert len(Run(results["trusted"].folder).predict(["the cat"])) == 1
    assert plan(spec.replace(seed=1, max_length=16)).errors, "it must be chosen each time"


def test_a_key_in_a_spec_is_not_exported(tiny, tmp_path):
    with pytest.raises(UserError, match="WANDB_API_KEY"):
        export(Spec(model=tiny["gpt2"], logger="csv", logger_options={"api_key": "made-up"}), tmp_path / "train.py")
    assert not (tmp_path / "train.py").exists()

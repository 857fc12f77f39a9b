"""What the planner makes of configs and tokenizers that are laid out otherwise than Llama's."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as tf
from support.families import save_family

from workbench import Spec, plan
from workbench.errors import UserError
from workbench.models.architecture import read_config, summarize
from workbench.recipe.job.config import Config
from workbench.recipe.runtime.processor_files import copy_processor_files

LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def config_of(settings, **overrides):
    return read_config(Spec(model="name", model_overrides=overrides), settings, None)


@pytest.mark.parametrize(
    ("family", "reason"), [("vit", "takes images"), ("whisper", "takes audio"), ("clip", "no head for text alone")]
)
def test_a_model_that_is_not_for_text_is_refused(family, reason):
    with pytest.raises(UserError, match=reason):
        summarize("name", config_of({"model_type": family}))


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"model_type": "mistral3"}, "decoder"),
        ({"model_type": "bert", "is_decoder": True}, "decoder"),
        ({"model_type": "xlnet"}, "encoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "encoder"),
        ({"model_type": "t5gemma"}, "encoder_decoder"),
    ],
)
def test_only_a_model_that_cannot_see_the_next_token_is_a_decoder(settings, kind):
    assert summarize("name", config_of(settings)).kind == kind


def test_overrides_reach_the_text_side_and_leave_the_rest_of_it():
    nested = {"model_type": "gemma3", "text_config": LLAMA, "vision_config": {"num_hidden_layers": 5}}
    for overrides in ({"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}):
        config = config_of(nested, **overrides)
        assert (config.text_config.num_hidden_layers, config.text_config.hidden_size) == (3, 32)
        assert config.vision_config.num_hidden_layers == 5
        flat = config_of({"model_type": "qwen2_vl", **LLAMA}, **overrides).text_config
        assert (flat.num_hidden_layers, flat.hidden_size) == (3, 32)
    both = config_of({"model_type": "t5gemma", "encoder": LLAMA, "decoder": LLAMA}, intermediate_size=40)
    assert both.encoder.intermediate_size == both.decoder.intermediate_size == 40
    with pytest.raises(UserError, match="no key 'num_hiden_layers'"):
        config_of(nested, text_config={"num_hiden_layers": 3})


@pytest.fixture
def spec(tiny, rows_file):
    return Spec(model=tiny["llama"], train=rows_file(8), text="text", target="", precision="fp32", compile=False)


def test_a_nested_model_is_measured_by_its_text_side(spec, tmp_path):
    nested = spec.replace(model=save_family(tmp_path / "gemma3", "gemma3"), tokenizer="bytes")
    planned = plan(nested.replace(model_overrides={"max_position_embeddings": 48}))
    text = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(nested.model).text_config)
    assert (planned.model.layers, planned.model.trainable_parameters) == (4, text.num_parameters())
    assert planned.spec.max_length == 48


def test_a_missing_head_and_a_model_that_cannot_run_are_refused(spec):
    random = spec.replace(init="random", tokenizer="bytes")
    (error,) = plan(random.replace(model="mamba2", target="label", task="classification")).errors
    assert "no classification head" in error.message and error.fix == {"task": "causal_lm"}
    (error,) = plan(random.replace(model_overrides={"num_key_value_heads": 3})).errors
    assert "fails in transformers when given text alone" in error.message


def test_added_tokens_may_lie_past_the_embedding_but_no_others(spec, tmp_path):
    tokenizer = tf.ByT5Tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(6)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "spare")
    planned = plan(spec.replace(tokenizer=tmp_path / "spare"))
    assert not planned.errors and planned.model.vocabulary == len(tokenizer) - 1
    assert any("no embedding for the tokenizer's <spare5>," in problem.message for problem in planned.problems)

    small = Path(shutil.copytree(spec.model, tmp_path / "small"), "config.json")
    small.write_text(json.dumps(json.loads(small.read_text()) | {"vocab_size": 200}))
    assert "384 tokens and the model only 200" in plan(spec.replace(model=small.parent)).errors[0].message


def test_a_processors_files_are_copied(tmp_path):
    files = {"preprocessor_config.json": '{"size": 28}', "chat_template.json": '{"chat_template": ""}'}
    for folder in ("base", "saved"):
        (tmp_path / folder).mkdir()
    for name, text in (files | {"config.json": "{}"}).items():
        (tmp_path / "base" / name).write_text(text)
    copy_processor_files(Config(model=str(tmp_path / "base")), tmp_path / "saved")
    assert {path.name: path.read_text() for path in (tmp_path / "saved").iterdir()} == files

"""Models of a real shape with random weights, in bf16 on disk as the hub would have them."""

import json
import multiprocessing
from pathlib import Path
from typing import Any

from harness import Case

from workbench.hardware import detect

SHARDS = 16
SMALL = {
    "gpt2": {"n_layer": 4, "n_embd": 256, "n_head": 4},
    "llama": {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 8},
    "mt5": {"num_layers": 4, "num_decoder_layers": 4, "d_model": 256, "d_ff": 640, "num_heads": 4},
    "qwen3_moe": {"num_hidden_layers": 2, "hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 16},
}


def write_shard(file: Path, shapes: dict[str, tuple[int, ...]], seed: int) -> None:
    import torch
    from safetensors.torch import save_file

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    weights = {
        name: (torch.empty(shape).normal_(std=0.02) if len(shape) > 1 else torch.ones(shape)).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(weights, file, {"format": "pt"})


def write_model(folder: Path, shape: dict[str, Any], with_weights: bool = True) -> None:
    """Each core draws its own shards. The config comes last, so a folder that has one is complete."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(**shape, dtype="bfloat16")
    folder.mkdir(parents=True, exist_ok=True)
    if with_weights:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        config.architectures = [type(model).__name__]
        weights = revert_weight_conversion(model, {name: weight.data for name, weight in model.named_parameters()})
        total, done = sum(weight.nbytes for weight in weights.values()), 0
        shards: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, weight in weights.items():
            shards.setdefault(f"model-{done * SHARDS // total:05}.safetensors", {})[name] = tuple(weight.shape)
            done += weight.nbytes
        with multiprocessing.get_context("fork").Pool(min(detect().cores, SHARDS)) as pool:
            pool.starmap(write_shard, [(folder / file, shards[file], seed) for seed, file in enumerate(shards)], 1)
        files = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        (folder / "model.safetensors").touch()  # Planning never opens it.
    config.save_pretrained(folder)


def shrunk_shape(shape: dict[str, Any]) -> dict[str, Any]:
    return shape | SMALL[shape["model_type"]] | {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}


def saved_model(case: Case, name: str, shape: dict[str, Any], small: bool, kept: bool = True) -> Path:
    """One that is not `kept` for later cases and commands goes with this case."""
    folder = (case.harness.options.models.resolve() if kept else case.folder) / (name + "-small" * small)

    def write() -> None:
        if not (folder / "config.json").exists():
            worker = case.worker(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
            worker.call(
                "random_models:write_model", folder, shrunk_shape(shape) if small else shape, seconds=case.timeout
            )
            worker.close()

    case.harness.once(str(folder), write)
    return folder

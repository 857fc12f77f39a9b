"""Real jobs on one GPU, launched through the workbench. Prints a table of what their own events report.

    python benchmarks/gpu_jobs.py --data FOLDER [JOB ...]

FOLDER holds sst2/train.tsv, sst2/dev.tsv and tinyshakespeare/input.txt.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from workbench import Run, Spec, launch
from workbench.spec import with_settings

GPT2_XL = {"n_layer": 48, "n_embd": 1600, "n_head": 25}
FLAN_T5_XL = {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
LLAMA_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip


def build_jobs(options: argparse.Namespace, scratch: Path) -> dict[str, Spec]:
    sst2 = Spec(train=options.data / "sst2/train.tsv", validation=options.data / "sst2/dev.tsv", max_length=128)
    text = Spec(train=options.data / "tinyshakespeare/input.txt", tokenizer=options.gpt2_tokenizer, max_length=1024)
    gpt2 = text.replace(model="gpt2", init="random", batch_size=32, learning_rate=3e-4, max_steps=30, eval_every=30)
    adapter = text.replace(model=scratch / "llama", tuning="lora", batch_size=1, max_steps=20, compile=False)
    return {
        "minilm": sst2.replace(model=options.minilm, batch_size=64, learning_rate=1e-4, epochs=2),
        "gpt2-xl": gpt2.replace(model_overrides=GPT2_XL, learning_rate=1e-4),
        "t5-xl-zero3": sst2.replace(
            model="t5", init="random", model_overrides=FLAN_T5_XL, tokenizer=options.t5_tokenizer, strategy="zero3",
            offload="all", precision="bf16", batch_size=32, learning_rate=5e-6, max_steps=10,
        ),
        "gpt2-fsdp": gpt2.replace(strategy="fsdp"),
        "gpt2-fp16": gpt2.replace(precision="fp16"),
        "gpt2-zero2": gpt2.replace(strategy="zero2"),
        "gpt2": gpt2,
        **{f"llama-lora-{bits}": adapter.replace(quantize=bits) for bits in ("none", "int8", "nf4")},
    }  # fmt: skip


def save_llama(folder: Path) -> None:
    """Only weights that load can be quantized, so random ones are saved first."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **LLAMA_1B), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def summarize(name: str, run: Run) -> str:
    if run.wait().status != "finished":
        return f"{name}: {run!r}\n{(run.folder / 'output.log').read_text()[-2500:]}"
    events = [json.loads(line) for line in (run.folder / "events.jsonl").read_text().splitlines()]
    of = {kind: [event for event in events if event["event"] == kind] for kind in ("start", "step", "eval", "note")}
    steps, start, last = of["step"], of["start"][0], of["eval"][-1]
    cells = [
        name,
        f"{start['parameters']:,}",
        f"{steps[0]['loss']:.3f} → {steps[-1]['loss']:.3f}",
        f"{last['accuracy']:.1%}" if "accuracy" in last else f"{last['loss']:.3f}",
        f"{statistics.median(step['tokens_per_second'] for step in steps[2:]):,.0f}",
        f"{statistics.median(step['tflops'] for step in steps[2:]):.1f}",
        f"{max(step['memory'][0] for step in steps[2:]) / 2**30:.2f}",
        f"{steps[0]['seconds']:.0f}",
        f"{events[-1]['time'] - events[0]['time']:.0f}",
    ]
    return "\n".join([f"| {' | '.join(cells)} |", *(note["message"] for note in of["note"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--minilm", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--gpt2-tokenizer", default="openai-community/gpt2")
    parser.add_argument("--t5-tokenizer", default="google/flan-t5-small")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key of every job")
    options = parser.parse_args()
    print("| Job | Parameters | Loss | Validation | Tokens/s | TFLOPS | Peak GiB | First step, s | Whole run, s |")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = build_jobs(options, Path(scratch))
        names = options.jobs or list(jobs)
        if any(name.startswith("llama") for name in names):
            save_llama(Path(scratch, "llama"))
        for name in names:
            print(summarize(name, launch(with_settings(jobs[name], options.set))), flush=True)


if __name__ == "__main__":
    main()

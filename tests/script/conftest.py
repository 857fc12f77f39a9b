import pytest
from support.tiny import write_rows

from workbench import Spec, export
from workbench.presets import STARTER


@pytest.fixture(scope="session")
def scripts(tiny, rows_file, tmp_path_factory):
    """Exported scripts that, between them, take nearly every branch of the recipe."""
    folder, rows = tmp_path_factory.mktemp("scripts"), rows_file(24)
    chat = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    (folder / "table.csv").write_text("text;score\n" + "".join(f"row {n};{n},5\n" for n in range(30)))
    chats = write_rows(folder / "chat.jsonl", chat)
    table = Spec(model=tiny["bert"], train=rows, text="text", target="label")
    answers = table.replace(model=tiny["t5"], target="answer", task="seq2seq")
    specs = {
        "starter": STARTER,
        "classifier": table.replace(strategy="fsdp", precision="bf16", validation=rows, tuning="bit_fit", patience=2),
        "pooled": table.replace(model=tiny["t5"], strategy="zero3", offload="nvme", tuning="ia3_norm", keep_best=2),
        "regression": table.replace(
            train=folder / "table.csv",
            target="score",
            logger="csv",
            lr_decay=0.9,
        ),
        "translation": answers.replace(
            compile=True, precision="fp16", test=rows, keep_best=1, merge=True, tuning="lora"
        ),
        "prefix_lm": answers.replace(
            target="", strategy="zero2", activation_checkpointing=True, nodes=2, sync_path="s3://a/b"
        ),
        "answers": answers.replace(model=tiny["gpt2"], task="causal_lm", tuning="lora", quantize="nf4", test=rows),
        "documents": table.replace(model=tiny["llama"], target="", strategy="fsdp", keep_best=1, prompt="<{text}>"),
        "packed": table.replace(model=tiny["t5"], precision="bf16", compile=True, tuning="lora_bias", batch_size=64),
        "fp8": table.replace(model=tiny["llama"], target="", precision="fp8", strategy="zero2", deepspeed={"a": 1}),
        # About the longest job that there can be.
        "everything": Spec(
            model=tiny["llama"], train=chats, validation=chats, test=chats, tuning="lora_norm", quantize="nf4",
            merge=True, dropout=0.1, lr_decay=0.9, trust_remote_code=True, strategy="zero2", precision="bf16",
            activation_checkpointing=True, keep_best=2, patience=2, logger="csv", sync_path=folder / "copy",
        ),
        "chat": Spec(model=tiny["t5"], train=chats, generate=True),
        "preference": Spec(model=tiny["llama"], train="sample:replies", tuning="lora", keep_best=1),
        "label_sets": Spec(model=tiny["bert"], train="sample:hotels", class_weights="balanced", test="sample:hotels"),
        "tags": Spec(model=tiny["bert"], train="sample:entities", tuning="lora", test="sample:entities"),
    }  # fmt: skip
    return {name: export(spec, folder / f"{name}.py") for name, spec in specs.items()}

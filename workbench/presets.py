"""The preset jobs that the form offers under "Start from"."""

from .spec import Spec

# The job that the form opens with. It needs neither a GPU nor a download, and its loss falls within a minute on two
# cores.
STARTER = Spec(
    model="gpt2",
    init="random",
    model_overrides={"n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 128, "vocab_size": 384},
    tokenizer="bytes",
    train="sample:pydoc",
    max_length=128,
    dropout=0.0,
    learning_rate=2e-3,
    max_steps=500,
    eval_every=100,
)

SENTIMENT = Spec(
    model="google/flan-t5-xl",
    task="classification",
    train="stanfordnlp/sst2",
    text=["sentence"],
    target="label",
    max_length=128,
    strategy="zero3",
    offload="all",
    batch_size=32,
    time_limit=180,
    eval_every=20,
    metric="accuracy",
    keep_best=1,
)
MULTILINGUAL = Spec(
    model="google/mt5-large",
    train="allenai/c4:multilingual",
    text=["text"],
    target="",
    max_length=512,
    max_steps=1000,
    eval_every=100,
    logger="tensorboard",
)
PARAPHRASES = Spec(
    model="google/mt5-xl",
    task="classification",
    train="google-research-datasets/paws-x:en",
    test={name: f"google-research-datasets/paws-x:{name}" for name in ("en", "de", "es", "fr", "ja", "ko", "zh")},
    text=["sentence1", "sentence2"],
    target="label",
    max_length=128,
    tuning="lora_norm",
    strategy="fsdp",
    batch_size=32,
)
LARGE_GPT2 = Spec(
    model="gpt2",
    init="random",
    model_overrides={"n_layer": 34, "n_embd": 1920, "n_head": 16},
    tokenizer="openai-community/gpt2",
    train="HuggingFaceFW/fineweb-edu:sample-10BT",
    text=["text"],
    target="",
    max_length=1024,
    strategy="zero2",
    activation_checkpointing=True,
    batch_size=32,
    learning_rate=1e-4,
    max_steps=30,
    max_rows=1000,
    eval_every=30,
)
TRANSLATION = Spec(
    model="facebook/m2m100_418M",
    train="wmt/wmt16:ro-en",
    text=["translation.en"],
    target="translation.ro",
    source_language="en",
    target_language="ro",
    max_length=128,
    strategy="zero2",
    offload="optimizer",
    batch_size=40,
)
CHAT = Spec(
    model="Qwen/Qwen2.5-7B-Instruct",
    train="trl-lib/Capybara",
    max_length=2048,
    tuning="lora",
    lora_rank=16,
    lora_alpha=32,
    batch_size=32,
    learning_rate=2e-4,
    eval_every=100,
)
PREFERENCES = Spec(
    model="Qwen/Qwen2.5-7B-Instruct",
    task="preference",
    train="trl-lib/ultrafeedback_binarized",
    max_length=1024,
    tuning="lora",
    lora_rank=16,
    lora_alpha=32,
    batch_size=32,
    eval_every=100,
)
MULTI_LABEL = Spec(
    model="FacebookAI/roberta-large",
    task="multi_label",
    train="google-research-datasets/go_emotions:simplified",
    max_length=64,
    batch_size=32,
    learning_rate=2e-5,
    epochs=3,
    eval_every=500,
    metric="micro_f1",
    keep_best=1,
)
ENTITIES = Spec(
    model="FacebookAI/xlm-roberta-large",
    task="token_classification",
    train="unimelb-nlp/wikiann:en",
    max_length=128,
    batch_size=32,
    learning_rate=2e-5,
    epochs=3,
    eval_every=200,
    metric="f1",
    keep_best=1,
)

# The parameters of the presets' pretrained models, for the form to suggest them with no download.
MODEL_SIZES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 135e6,
    "Qwen/Qwen2.5-7B-Instruct": 7.62e9,
    "distilbert/distilgpt2": 81.9e6,
    "sentence-transformers/all-MiniLM-L6-v2": 22.7e6,
    "FacebookAI/roberta-large": 355e6,
    "FacebookAI/xlm-roberta-large": 560e6,
    "google-t5/t5-small": 60.5e6,
    "google/flan-t5-small": 77e6,
    "google/flan-t5-xl": 2.85e9,
    "google/mt5-large": 1.23e9,
    "google/mt5-xl": 3.74e9,
    "facebook/m2m100_418M": 484e6,
}

_TINY_MT5 = {"d_model": 96, "d_ff": 192, "d_kv": 24, "num_heads": 4, "num_layers": 2, "vocab_size": 384}
_TINY_MT5["tie_word_embeddings"] = False
# Each job at full size, and in a smaller version for a laptop that downloads no dataset.
JOBS = {
    "A chat model on your own data": (
        CHAT,
        CHAT.replace(
            model="HuggingFaceTB/SmolLM2-135M-Instruct", train="sample:bookshop", max_length=128, batch_size=4,
            learning_rate=2e-3, max_steps=10,
        ),
    ),
    "Sentiment with Flan-T5's encoder": (
        SENTIMENT,
        SENTIMENT.replace(
            model="google/flan-t5-small", train="sample:reviews", validation_share=0.2, learning_rate=3e-4, eval_every=3
        ),
    ),
    "mT5 on multilingual text": (
        MULTILINGUAL,
        MULTILINGUAL.replace(
            model="mt5", init="random", model_overrides=_TINY_MT5, tokenizer="bytes", train="sample:multilingual",
            max_length=64, learning_rate=3e-3, max_steps=30, eval_every=10,
        ),
    ),
    "Paraphrases across languages": (
        PARAPHRASES,
        PARAPHRASES.replace(
            model="sentence-transformers/all-MiniLM-L6-v2", train="sample:paraphrases", learning_rate=2e-3,
            test={"de": "sample:paraphrases-de", "fr": "sample:paraphrases-fr"}, validation_share=0.2, batch_size=16,
        ),
    ),
    "A GPT-2 of the ZeRO paper": (
        LARGE_GPT2,
        LARGE_GPT2.replace(
            model_overrides=STARTER.model_overrides, tokenizer="bytes", train="sample:pydoc", max_length=128,
            batch_size=8, learning_rate=2e-3,
        ),
    ),
    "Translation into Romanian": (
        TRANSLATION,
        TRANSLATION.replace(
            model="google-t5/t5-small", train="sample:translations", prompt="translate English to Romanian:",
            source_language=None, target_language=None, max_length=32, max_rows=80, validation_share=0.2, batch_size=16,
        ),
    ),
    "Preference tuning with DPO": (
        PREFERENCES,
        PREFERENCES.replace(
            model="HuggingFaceTB/SmolLM2-135M-Instruct", train="sample:replies", validation_share=0.2, max_length=128,
            batch_size=4, learning_rate=2e-4, max_steps=12, eval_every=4,
        ),
    ),
    "Several labels for each text": (
        MULTI_LABEL,
        MULTI_LABEL.replace(
            model="sentence-transformers/all-MiniLM-L6-v2", train="sample:hotels", validation_share=0.2, batch_size=8,
            learning_rate=3e-4, eval_every=20,
        ),
    ),
    "Named entities": (
        ENTITIES,
        ENTITIES.replace(
            model="sentence-transformers/all-MiniLM-L6-v2", train="sample:entities", validation_share=0.2, batch_size=8,
            learning_rate=3e-4, eval_every=16,
        ),
    ),
}  # fmt: skip
PRESETS = {
    "A small GPT from scratch, with no download": STARTER,
    "A blank job on a pretrained model": Spec(),
    **{
        f"{name}, {size}": spec
        for name, specs in JOBS.items()
        for size, spec in zip(("full size", "laptop size"), specs, strict=True)
    },
}

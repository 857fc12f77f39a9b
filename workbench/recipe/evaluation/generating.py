"""A language model's answers, by greedy decoding."""

from functools import partial

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.functional import pad

from ..config import Config
from ..devices.batches import each_row
from ..devices.engine import Engine
from ..devices.heartbeat import heartbeat
from ..encoding.examples import encode_prompts
from ..kinds import Batch, Model, Tokenizer


def answer_tokens(cfg: Config, filler: int, synced: bool, model: Model, batch: Batch) -> Tensor:
    ids, mask, room = batch["input_ids"], batch["attention_mask"], cfg.max_target_length
    if not model.config.is_encoder_decoder:
        # A decoder writes on from the last position, so the padding moves to the front.
        order = mask.argsort(dim=1, stable=True)
        ids, mask, room = ids.gather(1, order), mask.gather(1, order), min(room, cfg.max_length // 2)
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True, "pad_token_id": filler}
    with model.register_forward_hook(lambda *_: heartbeat.set()):
        # Under a sharded strategy a rank that has finished must keep serving its weights to the others.
        tokens = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=room, synced_gpus=synced, **greedy)
    tokens = tokens[:, 1 if model.config.is_encoder_decoder else ids.size(1) :]
    return pad(tokens, (0, cfg.max_target_length - tokens.size(1)), value=filler)


def generate_answers(cfg: Config, engine: Engine, tokenizer: Tokenizer, rows: Dataset) -> list[str]:
    prompts = Dataset.from_dict(encode_prompts(rows[:], cfg, tokenizer))
    work = partial(answer_tokens, cfg, tokenizer.pad_token_id, engine.fabric.world_size > 1)
    tokens = each_row(cfg, engine, prompts, work)
    # A model's vocabulary may be larger than its tokenizer's.
    tokens = torch.where(tokens < len(tokenizer), tokens, tokenizer.pad_token_id)
    return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

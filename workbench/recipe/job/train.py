"""The training loop."""

from ..choices import chosen
from ..runtime.run import Runtime
from .model import build_model, register_remote_code
from .optimizer import build_optimizer, learning_rate, parameter_groups
from .tasks import encode, evaluate, row_losses
from .tasks.preference import log_probabilities
from .tokenizing import build_tokenizer, force_target_language
from .tuning import build_tuned_model


def train(run: Runtime) -> None:
    """Every process runs this, on its own share of each global batch."""
    cfg = run.cfg
    run.load_tokenizer(build_tokenizer)
    rows, validation = run.read_data()
    examples = run.tokenize(rows, encode)

    if chosen.remote_code:
        register_remote_code(cfg, cfg.model)
    model = run.load_model(build_model if chosen.full_tuning else build_tuned_model)
    if chosen.languages:
        force_target_language(model, run.tokenizer)
    if chosen.causal and chosen.pretrained and not chosen.full_tuning:
        run.train_untrained_tokens(examples)
    run.distribute(build_optimizer, parameter_groups(cfg, model))
    if chosen.pairs:
        # DPO compares the model with what it was before training. That is scored once, so no second copy is held.
        run.score_reference(log_probabilities, encode, examples, validation)

    # The runtime resumes before the first step, and logs, validates and saves checkpoints between steps.
    for step in run.steps(examples, validation, evaluate):
        for batch in step.micro_batches:  # Gradient accumulation.
            losses = run.forward(row_losses, batch)
            # With these weights, the sum over all micro-batches is the mean over the global batch's targets.
            run.backward((losses * batch["weight"]).sum())
        run.update(learning_rate(cfg, step.number, step.total), clip=cfg.clip)

    if chosen.merge:
        run.finish(build_base=build_model)  # The adapter is merged into a fresh copy of the base, and saved.
    else:
        run.finish()  # Save the model, and score any test sets.

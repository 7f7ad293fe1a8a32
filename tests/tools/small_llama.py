"""A small language model and its data, which the Trainer and Lightning both train."""

import torch
import transformers

GLOBAL_BATCH = 12
SAMPLE_COUNT = 3 * GLOBAL_BATCH
SAVED_STEP = 4
LAST_STEP = 8
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1
TOKENS = torch.randint(32, (SAMPLE_COUNT, 6), generator=torch.Generator().manual_seed(0))


def make_model(seed, **options):
    """Its attention's matrices all have one shape, so that only their order tells them apart."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**{"num_hidden_layers": 2, "tie_word_embeddings": True, **sizes, **options})
    return transformers.LlamaForCausalLM(config)


def make_optimizer(parameters):
    """It decays what the Trainer's does, and keeps the order that it is given."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, LEARNING_RATE)


def make_scheduler(optimizer):
    return transformers.get_linear_schedule_with_warmup(optimizer, 0, LAST_STEP)


def make_trainer(model, directory, **options):
    arguments = {
        "max_steps": LAST_STEP,
        "save_steps": SAVED_STEP,
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": 0.0,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": [],
        "use_cpu": True,
    }
    optimizers = options.pop("optimizers", (None, None))
    arguments = transformers.TrainingArguments(str(directory), **(arguments | options))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    return transformers.Trainer(model, arguments, train_dataset=samples, optimizers=optimizers)

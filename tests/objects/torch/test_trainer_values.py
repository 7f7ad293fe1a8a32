"""The arguments and the state of transformers' Trainer."""

from transformers import EarlyStoppingCallback, TrainerControl, TrainerState, TrainingArguments

import hyperpar as hp
from tests.support.places import load_with_report


def test_the_arguments_and_the_state_come_back(tmp_path):
    arguments = TrainingArguments(
        str(tmp_path / "out"),
        report_to="none",
        use_cpu=True,
        lr_scheduler_type="cosine_with_restarts",
        lr_scheduler_kwargs={"num_cycles": 2},
        eval_strategy="steps",
        eval_steps=5,
        optim="adafactor",
        debug="underflow_overflow",
        label_names=["labels"],
        accelerator_config={"split_batches": True, "gradient_accumulation_kwargs": {"sync_each_batch": True}},
    )
    progress = TrainerState(
        epoch=1.5,
        global_step=30,
        best_metric=0.25,
        log_history=[{"loss": 2.0, "step": 10}, {"eval_loss": 1.0, "step": 20}],
        stateful_callbacks=[EarlyStoppingCallback(3), TrainerControl()],
    )
    hp.save(tmp_path / "saved", {"arguments": arguments, "progress": progress})

    fresh = {
        "arguments": TrainingArguments(str(tmp_path / "other"), report_to="none", use_cpu=True),
        "progress": TrainerState(stateful_callbacks=[TrainerControl()]),
    }
    loaded, report = load_with_report(tmp_path / "saved", fresh)
    assert loaded == {"arguments": arguments, "progress": progress}
    assert loaded["arguments"].lr_scheduler_type is arguments.lr_scheduler_type
    assert loaded["arguments"].debug[0] is arguments.debug[0]
    assert report.notes == ()

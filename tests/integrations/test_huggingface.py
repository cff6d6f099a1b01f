"""The callback in the real Trainer, held against that Trainer's own evaluation."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torchmetrics.text import Perplexity
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from stabgap_pl.errors import InputError
from stabgap_pl.integrations.huggingface import GapCallback
from tests.models import same_state
from tests.runs import curves, metrics, probe_files, scalars


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=12, attention_dropout=0.1, **sizes))


def gpt2():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=12, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=12, num_labels=3, **sizes))


def counting(stride, size=24):
    """Sequences that count in steps of `stride`, with more or less padding."""
    rows = [[(start + stride * place) % 12 for place in range(12)] for start in range(size)]
    return [{"input_ids": r, "labels": r[: 12 - n % 5] + [-100] * (n % 5), "id": "x"} for n, r in enumerate(rows)]


def labelled(shift, size=24):
    return [{"input_ids": [n % 12] * 3, "label": (n + shift) % 3, "text": "unused"} for n in range(size)]


def trainer(model, data, *callbacks, evaluated=None, compute_metrics=None, **options):
    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 5, "learning_rate": 0.02}
    quiet = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments("out", **defaults | quiet | options)
    given = {"eval_dataset": evaluated, "compute_metrics": compute_metrics}
    return Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks), **given)


def own_loss(model, data, **options):
    return trainer(model, data, **options).evaluate(data)["eval_loss"]


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}, {"bf16": True}])
def test_the_loss_is_the_trainers_own_and_training_is_untouched(options):
    sets = [counting(1, 13), counting(5, 13)]
    model, alone, gaps, expected = language_model(), language_model(), GapCallback(sets, metric="loss"), []
    for stride in (1, 5):
        trainer(alone, counting(stride), **options).train()
        watched = trainer(model, counting(stride), gaps, **options)
        watched.train()
        expected.append([watched.evaluate(one)["eval_loss"] for one in sets])
    steps = 6 // options.get("gradient_accumulation_steps", 1)
    np.testing.assert_allclose(gaps.curves.scores[[steps, 2 * steps]], expected, rtol=1e-5)
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", [steps, 2 * steps])
    assert gaps.summary == metrics("out")
    assert curves("out").lr[[1, steps + 1]].tolist() == [0.02, 0.02]
    assert [step for step, _ in scalars("out")["loss/task_1"]] == [*range(2 * steps + 1)]
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), alone.parameters(), strict=True))


@pytest.mark.parametrize(("make", "data"), [(classifier, labelled), (language_model, counting), (gpt2, counting)])
def test_accuracy_is_that_of_the_trainers_predictions(make, data):
    model, gaps = make(), GapCallback([data(1), data(5)])
    for task in (1, 2):
        one = trainer(model, data((1, 5)[task - 1]), gaps, num_train_epochs=3)
        one.train()
        predicted = one.predict(data(1))
        answers, labels = predicted.predictions.argmax(-1), predicted.label_ids
        if data is counting:
            answers, labels = answers[:, :-1], labels[:, 1:]
        assert gaps.curves.at(1, 18 * task) == pytest.approx(100 * np.mean((answers == labels)[labels != -100]))


def test_a_wrapped_language_model_and_perplexity():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = language_model()

        def forward(self, input_ids, labels):
            return self.inner(input_ids=input_ids, labels=labels)

    gaps = GapCallback([counting(1, 5)], metric={"loss": "loss", "perplexity": Perplexity()})
    trainer(Wrapper(), counting(1), gaps).train()
    np.testing.assert_allclose(curves("out").perplexity_task_1, np.exp(curves("out").task_1), rtol=1e-5)


def test_a_pretrained_task_is_referred_to_step_0():
    model, gaps = language_model(), GapCallback([counting(1), counting(5)], metric="loss", pretrained_tasks=1)
    trainer(model, counting(1), num_train_epochs=3).train()
    before = own_loss(model, counting(1))
    trainer(model, counting(5), gaps).train()
    (gap,) = gaps.summary["gaps"]
    assert (gap["switch_step"], gap["reference"]) == (0, pytest.approx(before))
    assert gap["height"] == curves("out").task_1.max() - curves("out").task_1[0] > 0


def test_a_later_callbacks_edit_of_the_weights_is_scored():
    class Shrinking(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data.mul_(0.5)

    model, gaps = language_model(), GapCallback([counting(1)], metric="loss")
    trainer(model, counting(1), gaps, Shrinking()).train()
    assert gaps.summary["mean_final_accuracy"] == pytest.approx(own_loss(model, counting(1)))


def test_loading_the_best_checkpoint_is_a_boundary_change():
    model, gaps = language_model(), GapCallback([counting(1), counting(5)], metric="loss", every_n_steps=100)
    best = {
        "load_best_model_at_end": True,
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "greater_is_better": True,
    }
    first = trainer(
        model, counting(1), gaps, EarlyStoppingCallback(2), evaluated=counting(1), eval_steps=1, save_steps=1, **best
    )
    first.train()
    losses = [entry["eval_loss"] for entry in first.state.log_history if "eval_loss" in entry]
    trainer(model, counting(5), gaps).train()
    assert gaps.summary["task_ends"][0] == len(losses) < 6
    assert gaps.summary["final_accuracy"][0][0] == pytest.approx(losses[-1])
    assert gaps.summary["gaps"][0]["boundary_change"] == pytest.approx(max(losses) - losses[-1], rel=1e-4)


def test_a_marker_splits_one_call_to_train():
    gaps = GapCallback([counting(1)] * 3, task_fn=lambda state, model: state.global_step // 2)
    trainer(language_model(), counting(1), gaps).train()
    assert (gaps.summary["status"], gaps.summary["task_ends"]) == ("finished", [2, 4, 6])


def test_a_resume_and_a_new_process_give_the_same_curves():
    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 5:
                raise RuntimeError("crash")

    def callback(folder):
        return GapCallback([counting(1), counting(5)], metric="loss", dirpath=folder)

    model, alone = language_model(), callback("alone")
    for stride in (1, 5):
        trainer(model, counting(stride), alone).train()

    model, crashing, saving = language_model(), callback("resumed"), {"save_strategy": "steps", "save_steps": 3}
    with pytest.raises(RuntimeError, match="crash"):
        trainer(model, counting(1), crashing, Crash(), **saving).train()
    with pytest.raises(InputError, match="interrupted in task 1"):
        trainer(model, counting(5), crashing).train()
    trainer(model, counting(1), callback("resumed"), **saving).train("out/checkpoint-3")
    last = callback("resumed")
    last.continue_from("out/checkpoint-6")
    trainer(copy.deepcopy(model), counting(5), last).train()
    assert curves("resumed").equals(curves("alone"))
    assert metrics("resumed")["gaps"] == metrics("alone")["gaps"]


@pytest.mark.parametrize(
    ("make", "data", "probes"),
    [(language_model, counting, ["gradients", "path", "sharpness"]), (classifier, labelled, "all")],
)
def test_probes_leave_training_alone_and_resume_with_their_tensors(make, data, probes):
    def callback(folder):
        return GapCallback([data(1), data(5)], metric="loss", pretrained_tasks=1, probes=probes, dirpath=folder)

    plain, model, saving = make(), make(), {"save_strategy": "steps", "save_steps": 3}
    trainer(plain, data(5)).train()
    trainer(model, data(5), callback("alone"), **saving).train()
    trainer(make(), data(5), callback("resumed"), **saving).train("out/checkpoint-3")
    assert same_state(model, plain)
    assert probe_files("resumed") == probe_files("alone")
    line = pd.read_csv("alone/probes/path.csv").query("task == 1").score
    assert [line.iloc[0], line.iloc[-1]] == pytest.approx(
        [own_loss(make(), data(1)), own_loss(model, data(1))], rel=1e-5
    )

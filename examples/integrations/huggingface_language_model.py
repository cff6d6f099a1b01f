"""distilgpt2's loss on English prose, which it knows, while it learns Python code with some of that prose replayed.

Both texts come with Python: its language reference, and the source of one of its modules.
"""

import argparse
import inspect
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from stabgap_pl.integrations.huggingface import GapCallback

NAME, LENGTH = "distilbert/distilgpt2", 48


def passages(text):
    tokens = tokenizer(" ".join(text.split()), verbose=False)["input_ids"]
    pieces = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
prose, code = passages(topics["types"]), passages(inspect.getsource(argparse))

gaps = GapCallback({"prose": prose[::10], "code": code[::10]}, metric="loss", num_samples=8, pretrained_tasks=1)
train_set = [passage for text in (prose, code) for index, passage in enumerate(text) if index % 10]
arguments = TrainingArguments(
    "lightning_logs/language_model",
    max_steps=12,
    per_device_train_batch_size=4,
    learning_rate=5e-4,
    save_strategy="no",
    report_to="none",
)
Trainer(model, arguments, train_dataset=train_set, callbacks=[gaps]).train()

(gap,) = gaps.summary["gaps"]
print(f"The loss on prose was {gap['reference']:.2f}, and rose by {gap['height']:.2f} in {gap['time_to_min']} steps.")
print(f"Draw it: stabgap analyze {gaps.directory} --plot gap.png")

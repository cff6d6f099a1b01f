"""One fit, a task in each epoch, dict batches, and a head that is added when its task begins."""

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback, SchedulerResetCallback
from stabgap_pl.data.mnist import load_mnist

QUESTIONS = {"odd": lambda digit: digit % 2, "large": lambda digit: digit // 5, "third": lambda digit: digit % 3}


def samples(split, task, count):
    images, digits = load_mnist(split)
    answers = list(QUESTIONS.values())[task](digits[:count])
    return [{"image": x, "answer": y, "task": task} for x, y in zip(images[:count] / 255, answers, strict=True)]


class MultiHead(LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
        self.heads = nn.ModuleList()

    @property
    def current_task(self):  # the callbacks look for this attribute
        return self.current_epoch

    def on_train_epoch_start(self):
        self.heads.append(nn.Linear(64, 3).to(self.device))
        self.trainer.optimizers[0].add_param_group({"params": self.heads[-1].parameters()})

    def train_dataloader(self):
        seen = [sample for task in range(self.current_task + 1) for sample in samples("train", task, 3000)]
        return DataLoader(seen, batch_size=32 * (self.current_task + 1), shuffle=True)

    def forward(self, batch):
        features = self.trunk(batch["image"])
        logits = torch.stack([head(features) for head in self.heads], 1)
        return logits[torch.arange(len(logits)), batch["task"]]

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch), batch["answer"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.4)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}]


seed_everything(0)
evaluate = PerIterationEvalCallback(
    {name: samples("test", task, 10_000) for task, name in enumerate(QUESTIONS)},
    num_samples=500,
    seen_only=True,
    predict_fn=lambda module, batch, task_index: (module(batch), batch["answer"]),
)
gaps = GapMetricsCallback()
callbacks = [evaluate, SchedulerResetCallback(), gaps]
Trainer(max_epochs=3, devices=1, reload_dataloaders_every_n_epochs=1, callbacks=callbacks).fit(MultiHead())

print(f"Mean height {gaps.summary['mean_height']:.1f}. Draw it: stabgap analyze {evaluate.directory} --plot gap.png")

"""`GapMonitor` as a callback for Hugging Face's Trainer. It needs the extra [huggingface]."""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from inspect import currentframe, signature
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from stabgap_pl.core.eval_sets import EvalSets
from stabgap_pl.core.host import Host
from stabgap_pl.core.markers import plain_marker
from stabgap_pl.core.observers import PREDICT_FN_HINT
from stabgap_pl.core.sharing import Team
from stabgap_pl.errors import InputError
from stabgap_pl.integrations.adapter import Adapter

_STATE_FILE, _STATE_KEY = "trainer_state.json", "stabgap"
_TENSOR_KEY = "stabgap tensor"
_IGNORED = -100


class GapCallback(Adapter, TrainerCallback):  # type: ignore[misc]
    """Evaluate every task before the first update and after each one. Each `train()` that is not a resume is a task.

    Args:
        eval_sets: Datasets as the Trainer takes them, or DataLoaders; as a list in the order of the tasks, or by name.
        task_fn: `task_fn(state, model)` marks the task, as `model.current_task` does too.
        **options: `GapMonitor`'s. `metric="loss"` is the model's own loss, and accuracy counts tokens where labels
            are tokens. The default `dirpath` is the first Trainer's output_dir.

    Raises:
        InputError: For anything that would make a curve wrong. The message names the remedy.

    Example::

        gaps = GapCallback({"old": old_text, "new": new_text}, metric="loss", pretrained_tasks=1)
        Trainer(model, arguments, train_dataset=train_text, callbacks=[gaps]).train()
        print(gaps.summary["mean_height"])
    """

    def __init__(self, eval_sets: EvalSets, *, task_fn: Callable[[Any, Any], Any] | None = None, **options: Any):
        if options.get("ema_decay") is not None:
            raise InputError("ema_decay is not supported here: a Trainer's checkpoint has no place for the average.")
        super().__init__(eval_sets, options)
        self.task_fn = task_fn
        self._earlier: dict[str, Any] | None = None

    def continue_from(self, checkpoint: str | os.PathLike[str]) -> None:
        """Begin the next task after the one whose last checkpoint is in this folder, as in a new process."""
        self._earlier = _saved_monitor(json.loads(Path(checkpoint, _STATE_FILE).read_bytes())["stateful_callbacks"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.fsdp or args.deepspeed:
            raise InputError("Evaluating at each step needs the whole model in every process: no FSDP or DeepSpeed.")
        _move_to_the_end(self)
        self._model, self._is_new_task = given["model"], state.global_step == 0
        saved = self._earlier if self._is_new_task else _saved_monitor(state.stateful_callbacks)
        host = _TrainerHost(args, self._model, given["train_dataloader"].collate_fn, state.is_world_process_zero)
        self.note_new_training()
        self.attach(self._model, host, saved)
        self._earlier = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._follow_task(state)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._lr = float(given["optimizer"].param_groups[0]["lr"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.monitor.step(lr=self._lr, may_be_last=self._marker(state) is not None)
        if control.should_training_stop:  # now, before the best checkpoint is loaded
            self.monitor.end_task()
        control.should_training_stop |= self.monitor.diverged

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_training_stop and self._monitor is not None and self._monitor.output.is_open:
            self._monitor.end_task()

    on_evaluate = on_epoch_end  # which is where early stopping decides

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Into the checkpoint's own trainer_state.json, which the Trainer reads back from wherever it resumes."""
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", _STATE_FILE)
        if args.should_save and path.is_file():
            state.stateful_callbacks[_STATE_KEY] = json.dumps(self.monitor.state_dict(), default=_tensor_as_text)
            state.save_to_json(str(path))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._is_new_task:  # it had no update
            self._follow_task(state)
        self.detach()

    def _marker(self, state: Any) -> Any:
        return self.task_fn(state, self._model) if self.task_fn else getattr(self._model, "current_task", None)

    def _follow_task(self, state: Any) -> None:
        if (marker := plain_marker(self._marker(state))) is not None or self._is_new_task:
            self.monitor.begin_task(marker)
        else:
            self.monitor.continue_task()
        self._is_new_task = False


def _saved_monitor(states: dict[str, Any]) -> dict[str, Any]:
    if _STATE_KEY not in states:
        raise InputError("The checkpoint was saved without a GapCallback, so it has no curves to carry on.")
    return dict(json.loads(states[_STATE_KEY], object_hook=_tensor_from_text))


def _tensor_as_text(tensor: Tensor) -> dict[str, str]:
    torch.save(tensor.clone(), content := BytesIO())
    return {_TENSOR_KEY: b64encode(content.getvalue()).decode()}


def _tensor_from_text(found: dict[str, Any]) -> Any:
    return torch.load(BytesIO(b64decode(found[_TENSOR_KEY])), weights_only=True) if _TENSOR_KEY in found else found


def _move_to_the_end(callback: GapCallback) -> None:
    """So that an update is scored as the other callbacks leave it. Only the call stack leads to their list."""
    frame = currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    if frame is not None:
        handler = frame.f_locals["self"]
        handler.callbacks = [*(other for other in handler.callbacks if other is not callback), callback]


def _predicts_next(model: nn.Module) -> bool:
    """Whether the outermost language model in it has, at each place, the logits of the next token."""
    for part in model.modules():
        is_named_so = any(cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for cls in type(part).__mro__)
        if is_named_so or (isinstance(part, PreTrainedModel) and part.can_generate()):
            return not getattr(getattr(part, "config", None), "is_encoder_decoder", False)
    return False


class _TrainerHost(Host):
    """Batches as the Trainer's evaluation makes them. Its mixed precision is part of the model's forward already."""

    gives_loss = True

    def __init__(self, args: Any, model: nn.Module, collate: Callable[[list[Any]], Any], is_writer: bool) -> None:
        self._args, self._collate = args, collate
        self.is_writer, self.processes = is_writer, args.world_size
        self.team = Team.of_all(self.processes)
        base: Any = getattr(model, "get_base_model", lambda: model)()  # PEFT's wrapper takes any argument
        self._columns = {*signature(base.forward).parameters, "label", "label_ids", *(args.label_names or ())}
        self._predicts_next = _predicts_next(model)

    def as_eval_set(self, source: Any) -> Any:
        if isinstance(source, DataLoader):
            return source
        return DataLoader(source, self._args.per_device_eval_batch_size, collate_fn=self._collate_used_columns)

    def predict(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise InputError(f"An evaluation batch has no `labels`. {PREDICT_FN_HINT}.")
        outputs, labels = model(**batch), batch["labels"]
        loss, logits = (outputs.get("loss"), outputs.get("logits")) if isinstance(outputs, Mapping) else outputs[:2]
        if isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[:2] == labels.shape:
            if self._predicts_next:
                labels = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
            logits, labels = logits.flatten(0, 1), labels.flatten()
        elif isinstance(logits, Tensor) and labels.is_floating_point() and logits.shape == (*labels.shape, 1):
            logits = logits.squeeze(-1)  # a regression
        return logits, labels, loss

    def agreed(self, value: Any) -> Any:
        if self.processes == 1 or not torch.distributed.is_initialized():
            return value
        torch.distributed.broadcast_object_list(values := [value])
        return values[0]

    def default_folder(self) -> str:
        return str(self._args.output_dir)

    def _collate_used_columns(self, samples: list[Any]) -> Any:
        if self._args.remove_unused_columns and isinstance(samples[0], Mapping):
            samples = [{key: value for key, value in sample.items() if key in self._columns} for sample in samples]
        return self._collate(samples)

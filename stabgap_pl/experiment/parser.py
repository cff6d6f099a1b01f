"""The config keys, and parsing errors that fit on a line."""

import re
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import Namespace
from jsonargparse.typing import Path_fr
from lightning.pytorch.cli import LightningArgumentParser

from stabgap_pl.errors import InputError
from stabgap_pl.experiment.checkpoints import LastCheckpoint
from stabgap_pl.integrations.lightning.evaluation import PerIterationEvalCallback
from stabgap_pl.integrations.lightning.gap_metrics import GapMetricsCallback
from stabgap_pl.integrations.lightning.scheduler_reset import SchedulerResetCallback
from stabgap_pl.integrations.lightning.weight_average import WeightAverageCallback
from stabgap_pl.recipes.classifier import THESIS_LR
from stabgap_pl.storage.configs import CONFIG_ENCODING

_NOT_IN_A_CONFIG = {"eval_sets", "dirpath", "allow_new_module", "evaluation", "setting", "run_seed"}
CALLBACK_SECTIONS = {
    "eval": PerIterationEvalCallback,
    "gap": GapMetricsCallback,
    "scheduler_reset": SchedulerResetCallback,
    "ema": WeightAverageCallback,
    "checkpoint": LastCheckpoint,
}
_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value type|Given value: (Namespace|NestedArg|\{)"
    r"|Expected a path but|Expected a <class 'NoneType'>"
)
_REWORDINGS = (
    (r'Parser key "(.*?)":', r"\1:"),
    (r"<class '(?:\w+\.)*(\w+)'>", r"\1"),
    (r"\ba Sequence", "a list such as [1,2]"),
    (r"\ba int\b", "a whole number"),
    (r"Type .*? expects a function or a callable class: ", ""),
    (r"Expected a dot import path string: (\S+)", r"\1 is not a known class"),
    (r"a typing\.Literal", "one of "),
)


class ShortErrorParser(LightningArgumentParser):
    """Raises InputError with the cause, in place of printing pages of usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
        text = "; ".join(dict.fromkeys(line for line in lines if line and not _NOISE.match(line))).replace(":;", ":")
        for pattern, replacement in _REWORDINGS:
            text = re.sub(pattern, replacement, text)
        raise InputError(text[:600] + self._suggestion(text)) from ex

    def parse_path(self, path: str | PathLike[str], *args: Any, **kwargs: Any) -> Namespace:
        # jsonargparse would decode with the locale's encoding, which on Windows garbles a folder's name.
        file = Path_fr(path)
        text = Path(file.absolute).read_text(CONFIG_ENCODING)
        with file.relative_path_context():  # a config may name others, relative to itself
            config: Namespace = self.parse_string(text, file.relative, *args, **kwargs)
        return config

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        # The known subclasses of nn.Module alone run to pages.
        return re.sub(r",\s+known\s+subclasses:[^)]*", "", super().format_help(*args, **kwargs))

    def _suggestion(self, text: str) -> str:
        unknown = re.match(
            r"unrecognized arguments: --([\w.]+)|Group '(.+)' does not accept option '(.+)'|Option '(.+?)'", text
        )
        if unknown is None:
            return ""
        known = [action.dest for action in self._actions if not action.dest.endswith("help")]
        known += {key.split(".")[0] for key in known}
        close = get_close_matches(".".join(filter(None, unknown.groups())).lower(), known, n=1)
        return f". Did you mean {close[0]}?" if close else ". `--print_config` lists the keys."


def add_callback_arguments(parser: LightningArgumentParser) -> None:
    for section, callback in CALLBACK_SECTIONS.items():
        skip = _NOT_IN_A_CONFIG | (set() if section == "eval" else {"task_fn"})  # one serves all
        parser.add_class_arguments(callback, section, skip={*skip})
    parser.add_argument("--ckpt_path", type=str | None, help="Checkpoint to resume or test; its config is the default.")
    parser.set_defaults({"ema.decay": None})


def set_classifier_defaults(parser: LightningArgumentParser, names_other_optimizer: bool) -> None:
    # A default LR would be handed on to whichever optimizer the user names, and 0.2 ruins Adam.
    init_args = {} if names_other_optimizer else {"lr": THESIS_LR}
    parser.set_defaults(
        {
            "model.network": {"class_path": "stabgap_pl.MLP"},
            "model.optimizer": {"class_path": "torch.optim.SGD", "init_args": init_args},
        }
    )

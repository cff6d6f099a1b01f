"""The public callbacks, for `lightning.pytorch` and `pytorch_lightning` alike."""

import sys
from importlib import import_module

from lightning_utilities.core import rank_zero

# Importing either package sends both packages' messages to its own logger. They stay with the one that the user chose.
_log = rank_zero.log if "pytorch_lightning" in sys.modules else None
import_module("lightning.pytorch")
_log = _log or rank_zero.log
import_module("pytorch_lightning")
rank_zero.log = _log

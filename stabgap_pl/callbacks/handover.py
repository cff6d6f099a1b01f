"""Taking a callback's state from the checkpoint of an earlier task."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback

from stabgap_pl.errors import InputError


class ContinuingCallback(Callback):
    """A callback whose task sequence can go on in another process."""

    def continue_from(self, checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        """Carry on from the Lightning checkpoint of an earlier task, given by its path or already loaded."""
        loaded = checkpoint if isinstance(checkpoint, Mapping) else torch.load(checkpoint, "cpu", weights_only=True)
        states = loaded.get("callbacks", {})
        if not states.get(self.state_key):
            raise InputError(f"The checkpoint has no state of {self.state_key}; it has {', '.join(states) or 'none'}.")
        self.load_state_dict(states[self.state_key])

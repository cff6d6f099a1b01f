"""Saving whatever a method holds, and what it has added to the network, without its author's help."""

from typing import Any

import torch
from torch import Tensor, nn

from stabgap_pl.core.torch_internals import hook_tables, open_hook_tables
from stabgap_pl.errors import InputError
from stabgap_pl.methods.base import Method
from stabgap_pl.methods.pickling import Pickler, Unpickler
from stabgap_pl.storage.schemas import MethodState

_HOOKS = "(a hook on the network)"


class StateKeeper:
    """Sets the method up. Its hooks are saved along with its attributes, since they often share objects with them."""

    def __init__(self, method: Method, network: nn.Module) -> None:
        self._method, self._network, self._others = method, network, dict[str, object]()
        before = self._hook_ids()
        method.setup(network)
        self._hooks_of_setup = self._hook_ids() - before
        self._buffer_shapes = {name: buffer.shape for name, buffer in network.named_buffers()}

    def start(self, **others: object) -> None:
        """`others` are further objects to which the method may refer, and which a resumed run makes for itself."""
        self._others, self._foreign_hooks = others, self._hook_ids() - self._hooks_of_setup

    def save(self) -> MethodState:
        live, tables = self._live(), hook_tables(self._network).items()
        own = {name: {key: table[key] for key in table if key not in self._foreign_hooks} for name, table in tables}
        hooks = {name: table for name, table in own.items() if table}
        saved: dict[str, Any] = {**(self._method.__getstate__() or {}), _HOOKS: hooks}  # type: ignore[dict-item]
        pickler, unsaved = Pickler(live), None
        if not pickler.takes(saved):
            unsaved = next((name for name, value in saved.items() if not Pickler(live).takes(value)), "")
            (pickler := Pickler(live)).takes({})
        buffers = self._network.named_buffers()
        return {
            "pickled": pickler.pickled,
            "tensors": pickler.tensors,
            "unsaved": unsaved,
            "hook_tables": [name for name, table in tables if table or isinstance(live[_owner(name)], Tensor)],
            "buffers": {name: buffer for name, buffer in buffers if buffer.shape != self._buffer_shapes.get(name)},
        }

    def add_buffers(self, state: MethodState, persistent: set[str]) -> None:
        """Before the weights are loaded."""
        for name, buffer in state["buffers"].items():
            owner, _, own_name = name.rpartition(".")
            self._network.get_submodule(owner).register_buffer(own_name, buffer, persistent=name in persistent)

    def load(self, state: MethodState, device: torch.device) -> None:
        if state["unsaved"] is not None:
            raise InputError(f"This run cannot be resumed. {self.why_unsaved(state['unsaved'])}")
        open_hook_tables(self._network, state["hook_tables"])
        saved = Unpickler(state["pickled"], state["tensors"], self._live(), device).load()
        hooks = saved.pop(_HOOKS)
        for name, table in hook_tables(self._network).items():
            for key in self._hooks_of_setup:
                table.pop(key, None)
            table.update(hooks.get(name, {}))
            self._foreign_hooks -= hooks.get(name, {}).keys()
        getattr(self._method, "__setstate__", vars(self._method).update)(saved)

    def why_unsaved(self, attribute: str) -> str:
        return f"{type(self._method).__name__}.{attribute} cannot be pickled. Leave it out in a __getstate__ method."

    def _hook_ids(self) -> set[int]:
        return {key for table in hook_tables(self._network).values() for key in table}

    def _live(self) -> dict[str, object]:
        network = self._network
        parts = (*network.named_modules(), *network.named_parameters(), *network.named_buffers())
        named = (*parts, *hook_tables(network).items())
        return {"method": self._method, **{f"network.{name}": part for name, part in named}, **self._others}


def _owner(table: str) -> str:
    return f"network.{table.rpartition(':')[0]}"

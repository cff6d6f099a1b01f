"""Was the dip avoidable? Kamath et al. (2024) asked this."""

from typing import Any

from torch import Tensor, nn

from stabgap_pl.core.probes.base import Probe
from stabgap_pl.core.probes.moment import Moment
from stabgap_pl.limits import check_count


class PathProbe(Probe):
    """Each task's score along the straight line from the weights at a switch to those at the task's end.

    Buffers, such as BatchNorm's statistics, move along the line too. A task in which the model changes its shape
    has no line.

    Args:
        points: How many points of the line are scored, both ends included.
        **kwargs: Those of `Probe`.
    """

    def __init__(self, points: int = 21, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_count("The path's number of points", points, least=3, most=1001)
        self.points = points

    def is_due(self, steps_in_task: int, has_old_tasks: bool) -> bool:
        return False

    def measure(self, now: Moment) -> None:
        if not now.steps_in_task:
            tensors = _moving_tensors(now.model) if now.old_tasks else {}
            now.memory["start"] = {name: one.detach().to("cpu", copy=True) for name, one in tensors.items()}

    def task_ended(self, now: Moment) -> None:
        live, start = _moving_tensors(now.model), now.memory["start"]
        if not (now.steps_in_task and start and _shapes(live) == _shapes(start)):
            return
        ends = {name: (start[name].to(one), one.data) for name, one in live.items()}
        try:
            for point in range(self.points):
                position = point / (self.points - 1)
                for name, (first, last) in ends.items():  # no live value is written. A mask may be infinite.
                    live[name].data = first.lerp(last, position).where(first != last, last)
                for task in now.tasks:
                    now.record(task=task, position=position, score=now.score(task))
        finally:
            for name, (_, last) in ends.items():
                live[name].data = last


def _moving_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: one for name, one in (*model.named_parameters(), *model.named_buffers()) if one.is_floating_point()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: one.shape for name, one in tensors.items()}

"""The metrics of a whole run: their names, which way is better, and how tables show them."""

from dataclasses import dataclass
from typing import Literal

from stabgap_pl.metrics.curves import Measure


@dataclass(frozen=True)
class RunMetric:
    """
    Attributes:
        caption: `{}` stands for the name of what the curves measure.
        better: "score" for a metric that is better in the direction in which the curves' own score is.
        rests_on_heights: Whether skipping steps can only make it look better.
        needs_two_tasks: Whether a run of one task never has it.
        needs_only_ends: Whether it follows from the scores at the ends of tasks, which are never estimates.
        is_time: Whether it counts steps, and is None in a run that never gets there.
    """

    caption: str
    better: Literal["score", "higher", "lower"]
    rests_on_heights: bool = False
    needs_two_tasks: bool = True
    needs_only_ends: bool = False
    is_time: bool = False

    def sign(self, measure: Measure) -> int:
        """The factor that makes higher better."""
        return {"score": measure.sign, "higher": 1, "lower": -1}[self.better]

    def title(self, measure: Measure) -> str:
        return self.caption.format(measure.name)


RUN_METRICS = {
    "mean_final_accuracy": RunMetric("final {}", "score", needs_two_tasks=False, needs_only_ends=True),
    "mean_height": RunMetric("mean height", "lower", rests_on_heights=True),
    "objective": RunMetric("objective", "score", rests_on_heights=True),
    "smoothed_objective": RunMetric("smoothed objective", "score"),
    "min_acc": RunMetric("min_acc", "score", rests_on_heights=True),
    "wc_acc": RunMetric("wc_acc", "score", rests_on_heights=True),
    "wf10": RunMetric("wf10", "lower", needs_two_tasks=False),
    "wf100": RunMetric("wf100", "lower", needs_two_tasks=False),
    "wp10": RunMetric("wp10", "higher", needs_two_tasks=False),
    "wp100": RunMetric("wp100", "higher", needs_two_tasks=False),
    "anytime_accuracy": RunMetric("anytime {}", "score", needs_two_tasks=False),
    "mean_steps_to_90": RunMetric("steps to 90%", "lower", is_time=True),
    "mean_lasting_drop": RunMetric("lasting drop", "lower"),
    "mean_transient_drop": RunMetric("transient drop", "lower", rests_on_heights=True),
    "mean_sustained_height": RunMetric("sustained height", "lower"),
    "learning_accuracy": RunMetric("learning {}", "score", needs_two_tasks=False, needs_only_ends=True),
    "forgetting": RunMetric("forgetting", "lower", needs_only_ends=True),
    "backward_transfer": RunMetric("backward transfer", "higher", needs_only_ends=True),
}
DEFAULT_RANKING = "smoothed_objective"

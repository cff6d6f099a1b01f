"""The metrics of a whole run: their names, which way is better, and how tables show them."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RunMetric:
    """
    Attributes:
        better: "score" for a metric that is better in the direction in which the curves' own score is.
        table: The table of a report that it belongs to.
    """

    caption: str
    better: Literal["score", "higher", "lower"]
    table: Literal["overview", "stability"]

    def sign(self, score_is_better_higher: bool) -> int:
        """The factor that makes higher better."""
        return 1 if self.better == "higher" or (self.better == "score" and score_is_better_higher) else -1


RUN_METRICS = {
    "mean_final_accuracy": RunMetric("mean final accuracy", "score", "overview"),
    "mean_height": RunMetric("mean height", "lower", "overview"),
    "objective": RunMetric("objective", "score", "overview"),
    "smoothed_objective": RunMetric("smoothed objective", "score", "overview"),
    "min_acc": RunMetric("min_acc", "score", "stability"),
    "wc_acc": RunMetric("wc_acc", "score", "stability"),
    "wf10": RunMetric("wf10", "lower", "stability"),
    "wf100": RunMetric("wf100", "lower", "stability"),
    "wp10": RunMetric("wp10", "higher", "stability"),
    "wp100": RunMetric("wp100", "higher", "stability"),
    "anytime_accuracy": RunMetric("anytime_accuracy", "score", "stability"),
    "mean_steps_to_90": RunMetric("mean_steps_to_90", "lower", "stability"),
}
DEFAULT_RANKING = "smoothed_objective"

"""What each kind of stored file holds, in its current version. It is plain data, and in checkpoints also tensors."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from stabgap_pl.metrics.gaps import Gap

Status = Literal["running", "finished", "diverged"]
Stage = Literal["grid", "search", "rerun", "runs"]
Setting = dict[str, str | int | float | bool | list[Any] | None]
Environment = dict[str, str | int]
Marker = str | int | float | bool | list[Any] | None
TableName = Annotated[str, Meta(pattern=r"^[a-z0-9_]+(\.[a-z0-9_]+)?$")]  # it becomes that of a file
ScoreRows = list[list[float | None]]


class StoredMeasure(TypedDict):
    name: str
    higher_is_better: bool
    percent: bool


class StoredSampling(TypedDict):
    num_samples: int | None
    resample: bool
    seed: int


class Averaging(TypedDict):
    """`by` is "stabgap" for our moving average, else the name of the class that averaged."""

    by: str
    decay: float | None


class EstimateErrors(TypedDict):
    """How far adaptive evaluation's estimates were off, in the `checks` cells that were also scored in full.

    The mean is of those that would have been whatever their estimate.
    """

    checks: int
    mean_error: float | None
    max_error: float | None


class MeasureResults(TypedDict):
    """One metric's part of `metrics.json`. The run's metrics of `metrics.registry` stand beside these keys."""

    measure: StoredMeasure
    start_scores: ScoreRows
    window: NotRequired[int | None]
    smoothing: NotRequired[float]
    final_accuracy: NotRequired[ScoreRows]
    gaps: NotRequired[list[Gap]]


class RunFile(MeasureResults):
    """`metrics.json`."""

    run_id: str | None
    status: Status
    task_names: list[str]
    task_ends: list[int]
    task_order: list[int]
    unfinished_because: NotRequired[str | None]
    setting: NotRequired[Setting | None]
    run_seed: NotRequired[int | None]
    sampling: NotRequired[StoredSampling]
    averaging: NotRequired[Averaging | None]
    forward_share: float
    adaptive: EstimateErrors | None
    environment: NotRequired[Environment | None]
    engine: NotRequired[str]
    other_metrics: NotRequired[dict[str, MeasureResults]]


class ProbeDescription(TypedDict):
    """`kind` names the shipped probe that it is, if any. Without `num_samples`, it has as many as the curves."""

    kind: str | None
    num_samples: int | None
    own_samples: bool
    own_loss: bool


class ProbesFile(TypedDict):
    """`probes/probes.json`. `rows` has the length of each table beside it."""

    probes: dict[TableName, ProbeDescription]
    rows: dict[TableName, int]


class SweepSetting(TypedDict):
    """`runs` has the seed of each run, by the name of its folder."""

    values: dict[str, Any]
    stage: Stage
    runs: dict[str, int]


class Identity(TypedDict):
    """See `storage.identity`. `setting` is the digest of the run's."""

    setting: str
    environment: Environment
    window: int | None
    smoothing: float


class ValidSetting(TypedDict):
    """What a worker found when it checked one of a sweep's settings.

    Attributes:
        contents: The digests of the code and data that it names.
        steps: Those of a run, and `tasks` likewise; 0 if only the user's code knows.
        unused: Why a key has no effect in it.
    """

    identity: Identity
    contents: dict[str, str]
    accelerator: str
    steps: int
    tasks: int
    unused: dict[str, str]


class Manifest(TypedDict):
    """`sweep.json`. `trials` has each search's points, and `checked` spares a restart the check of its settings."""

    rank_by: str
    settings: list[SweepSetting]
    trials: NotRequired[dict[str, list[dict[str, Any]]]]
    checked: NotRequired[dict[str, ValidSetting]]


class RecordState(TypedDict):
    """Each column and each channel's start scores are little-endian float64, in base64.

    A float64 tensor would keep a checkpoint from loading on Apple's GPUs.
    """

    task_names: list[str]
    task_order: list[int]
    task_ends: list[int]
    step: int
    lr: float
    loss: float
    columns: dict[str, str]
    start_scores: dict[str, str]


class KeptState(TypedDict):
    """What adaptive evaluation keeps of a task, packed as the record is. The logits are float32.

    `levels` has the reference, the lowest score, and the levels not yet reached.
    """

    positions: str
    targets: str
    logits: str
    are_probabilities: bool
    stretch: int
    levels: str


class ProbesState(TypedDict):
    """A run's probes in a checkpoint. `tables` and `ending` are JSON, and `memory` may hold tensors."""

    tables: str
    ending: str
    memory: dict[str, dict[str, Any]]
    lows: list[tuple[int, float]]
    step: int
    measured: list[str]


StoredScores = dict[str, list[tuple[int, float]]]


class MonitorState(TypedDict):
    """A `GapMonitor` in a checkpoint.

    Attributes:
        conditions: What must stay the same along a curve.
        markers: Each marker seen, with its task.
        marker: That of the latest task.
        held_scores: The last update's scores by channel and task, if they are not in the record yet.
        held_row: Likewise an adaptive row. `kept` is then as that row leaves it.
        loggers: Those that have the curves so far.
    """

    run_id: str
    diverged: bool
    closed: bool
    environment: Environment
    conditions: dict[str, Any]
    set_sizes: list[int]
    record: RecordState
    markers: list[tuple[Marker, int]]
    marker: Marker
    held_scores: StoredScores | None
    held_row: StoredScores | None
    kept: list[tuple[int, KeptState]]
    directory: str | None
    loggers: list[str]
    probes: ProbesState
    average: NotRequired[AverageState]
    boundaries: NotRequired[BoundaryState]


class AverageState(TypedDict):
    """`averages` has a tensor for each parameter."""

    averages: dict[str, Any]
    updates: int


class BoundaryState(TypedDict):
    """Where a Lightning callback stands in the sequence of tasks.

    `readings` has the value of each source of a marker when the last batch began, and `after_batch` when it ended.
    """

    started: bool
    readings: list[Marker]
    after_batch: list[Marker]
    marker: Marker


class FitState(TypedDict):
    """What `stabgap fit` adds to a checkpoint.

    Attributes:
        contents: The digests of the code and data that the config names.
        frozen: The weights that are not trained, and `in_eval_mode` the modules; None where that is not known.
    """

    config: dict[str, Any]
    contents: dict[str, str]
    random_state: dict[str, Any]
    frozen: list[str] | None
    in_eval_mode: list[str] | None
    is_mid_epoch: bool


class MethodState(TypedDict):
    """A method's attributes in a checkpoint, and what it may have done to the network beside changing its weights.

    Attributes:
        pickled: A tensor of bytes. It refers to `tensors` by position, and to parts of the network by name.
        unsaved: The attribute that could not be pickled, if any. Then none is saved.
        hook_tables: Those that must exist before it is unpickled.
        buffers: Those that the network has gained since `setup`, or that have changed their shape.
    """

    pickled: Any
    tensors: list[Any]
    unsaved: str | None
    hook_tables: list[str]
    buffers: dict[str, Any]

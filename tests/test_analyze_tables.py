"""Which columns `analyze` takes for the tasks, and how it reads their cells."""

from pathlib import Path

import pytest

from tests.runs import analyze, error_of
from tests.tables import ERROR_A, ERROR_B, LOSS_A, LOSS_B, MEAN, A, B, C, write


def write_long(labels, header="step,set,acc,loss", by_task=False):
    rows = [(n, label, own[n]) for label, own in zip(labels, (A, B, MEAN), strict=False) for n in range(9)]
    rows = rows if by_task else sorted(rows, key=lambda row: row[0])[::-1]
    Path("c.csv").write_text(header + "\n" + "".join(f"{n},{label},{value},1\n" for n, label, value in rows))
    return "c.csv"


def headline(result):
    return pytest.approx((result["gaps"][0]["height"], result["mean_final_accuracy"]))


@pytest.mark.parametrize(
    ("first", "second", "others"),
    [
        ("task_1", "task_2", ["avg_acc"]),
        ("split_1", "split_2", ["mean_acc"]),
        ("T0", "T1", ["test_accuracy"]),
        ("acc_task1", "acc_task2", ["acc", "best_acc_task1", "acc_task1_std", "acc_class_0", "grad_accum_1"]),
        ("acc_1", "acc_2", ["acc"]),
        ("acc_0", "acc_1", ["acc", "top5"]),
        ("acc", "acc_1", ["loss"]),
        ("acc", "acc_task2", []),
        ("valAcc1", "valAcc2", ["f1_task_1", "f1_task_2"]),
        ("acc_1/dataloader_idx_0", "acc_2/dataloader_idx_1", ["error_1", "error_2"]),
        ("cifar10_task1_top1_acc", "cifar10_task2_top1_acc", ["task"]),
        ("accTask1", "accTask2", ["avgAcc", "lossTask1", "lossTask2", "trainAccTask1", "acc_gap_task1"]),
        ("val_acc_epoch/dataloader_idx_0", "val_acc_epoch/dataloader_idx_1", ["avg_acc", "train_acc_epoch"]),
    ],
)
def test_the_tasks_columns_are_found(first, second, others, capsys):
    result = analyze(capsys, write(dict.fromkeys(others, MEAN) | {second: B, first: A}), "--switches", 2)
    assert (result["task_names"], headline(result)) == ([first, second], (9, 90))


def test_a_first_task_without_a_number(capsys):
    path = write({"acc": A, "acc_1": B, "acc_2": C})
    assert headline(analyze(capsys, path, "--switches", 2, 5)) == (9, 91)
    assert "'acc' to 'acc_2'; or 'acc_1' to 'acc_2'" in error_of(capsys, "analyze", path, "--switches", 2)
    path = write({"acc": MEAN, "acc_1": A, "acc_2": B})
    assert analyze(capsys, path, "--switches", 2, 5)["task_names"] == ["acc_1", "acc_2"]


@pytest.mark.parametrize("names", [["base_acc", "task1_acc"], ["acc", "acc_task1"], ["mnist", "task_1"]])
def test_a_column_that_may_be_the_first_of_too_few_is_not_dropped(names, capsys):
    path = write(dict(zip(names, (A, B), strict=True)))
    assert f"{names[0]!r} to {names[1]!r}; or {names[1]!r}" in error_of(capsys, "analyze", path, "--switches", 2)
    assert headline(analyze(capsys, path, "--switches", 2, "--columns", *names)) == (9, 90)
    path = write({names[1]: A, "avg_acc": MEAN, "loss": LOSS_A})
    assert headline(analyze(capsys, path, "--switches", 2)) == (9, 89.5)


@pytest.mark.parametrize(
    ("columns", "args", "named"),
    [
        ({"task_1": A, "task_2": B, "acc_1": A, "acc_2": B}, [], "'task_1' to 'task_2'; or 'acc_1' to 'acc_2'"),
        ({"val_acc_1": A, "test_acc_1": A}, [], "'val_acc_1'; or 'test_acc_1'"),
        ({"mnist": A, "fashion": B, "avg_acc": MEAN}, [], "'mnist'; or 'fashion'"),
        ({"mnist": A, "fashion": B, "acc": MEAN}, [], "'acc'; or 'mnist'; or 'fashion'"),
        ({"acc_rep0": A, "acc_rep1": B}, [], "'acc_rep0'; or 'acc_rep1'"),
        ({"acc/Task001/Exp000": A, "acc/Task000/Exp001": B}, [], "one by one"),
        ({"testErrorTask1": A, "testErrorTask2": B}, [], "is no accuracy"),
        ({"errtask1": A, "errtask2": B}, [], "is no accuracy"),
        ({"inaccuracy": A}, [], "is no accuracy"),
        ({"current_acc": A, "avg_acc": MEAN}, [], "'current_acc'; or 'avg_acc'"),
        ({"acc_first": A, "acc_second": B}, [], "'acc_first'; or 'acc_second'"),
        ({"split_1": A, "split_2": B, "acc": MEAN}, [], "'split_1' to 'split_2'; or 'acc'"),
        ({"acc_1": A, "acc_3": B, "acc": MEAN}, [], "one by one"),
        ({"err_task1": ERROR_A, "err_task2": ERROR_B, "acc": MEAN}, [], "--lower-is-better"),
        ({"testError1": ERROR_A, "testError2": ERROR_B, "avg_acc": MEAN}, [], "--lower-is-better"),
        ({"ppl_1": ERROR_A, "ppl_2": ERROR_B}, [], "--lower-is-better"),
        ({"val_perplexity": ERROR_A}, ["--scale", "raw"], "--lower-is-better"),
        ({"wer": ERROR_A, "acc": A}, ["--columns", "wer", "--scale", "percent"], "--lower-is-better"),
        ({"acc": A, "loss": LOSS_B}, ["--columns", "acc", "loss", "--lower-is-better"], "different metrics"),
        ({"task_1": LOSS_A, "task_2": LOSS_B}, [], "falls while it is learned"),
        ({"acc (%)": [a / 100 for a in A]}, [], "--scale"),
        ({"acc": [f"{a}%" for a in A]}, ["--scale", "fraction"], "% signs"),
        ({"acc": ["0.1", *(f"{a}%" for a in A[1:])]}, [], "no % sign"),
        ({"ppl": [f"1,{n}50" for n in range(9)]}, ["--lower-is-better"], "--decimal"),
        ({"r - acc": A, "r - acc__MIN": B, "r - acc__MAX": A}, [], "averaged"),
    ],
    ids=lambda value: str(list(value))[:40] if isinstance(value, dict) else "",
)
def test_what_has_several_readings_is_refused(columns, args, named, capsys):
    assert named in error_of(capsys, "analyze", write(columns), "--switches", 2, *args)


@pytest.mark.parametrize(("name", "metric"), [("test_error_task", "error"), ("ppl_", "perplexity"), ("nll", "loss")])
def test_lower_is_better_finds_its_own_columns(name, metric, capsys):
    path = write({f"{name}1": ERROR_A, f"{name}2": ERROR_B, "acc_1": A, "acc_2": B})
    result = analyze(capsys, path, "--switches", 2, "--lower-is-better")
    assert (headline(result), result["measure"]["name"]) == ((9, 10), metric)


def test_higher_is_better_overrides_a_name(capsys):
    result = analyze(
        capsys, write({"neg_loss": [a - 100 for a in A]}), "--switches=2", "--higher-is-better", "--scale=raw"
    )
    assert headline(result) == (9, -10.5)


def test_a_lone_curves_csv_of_a_loss(capsys):
    leading = {"train_task": [1] * 3 + [2] * 6}
    path = write(leading | {"task_1": [2 + loss / 10 for loss in LOSS_A], "task_2": [2 + loss / 10 for loss in LOSS_B]})
    assert "--lower-is-better" in error_of(capsys, "analyze", path)
    assert analyze(capsys, path, "--lower-is-better")["mean_height"] == pytest.approx(0.08)
    assert "'acc_task_1'" in error_of(capsys, "analyze", write(leading | {"task_1": A, "task_2": B, "acc_task_1": A}))


def test_percent_signs_mean_percent(capsys):
    path = write({"acc_1": [f"{a / 100}%" for a in A], "acc_2": [f"{b} %".replace(".", ",") for b in B]})
    assert headline(analyze(capsys, path, "--switches", 2)) == (0.09, (0.895 + 90.5) / 2)


@pytest.mark.parametrize(
    ("thousands", "decimal", "separator"),
    [(",", ".", ","), (",", ".", "\t"), (".", ",", ";"), (" ", ",", ";"), ("\u202f", ",", ","), ("'", ".", ";")],
)
@pytest.mark.parametrize(("first", "stride"), [(0, 125), (1000, 1000), (0, 500_000)])
def test_marks_between_thousands(thousands, decimal, separator, first, stride, capsys):
    def spelled(numbers):
        return [f"{number:,}".translate({ord(","): thousands, ord("."): decimal}) for number in numbers]

    steps, perplexities = range(first, first + 9 * stride, stride), [int(100 * error) for error in ERROR_A]
    path = write({"acc": spelled(A), "ppl": spelled(perplexities)}, steps=spelled(steps), separator=separator)
    result = analyze(capsys, path, "--switches", steps[2])
    assert (result["task_ends"], headline(result)) == ([steps[2], steps[8]], (9, 89.5))
    assert headline(analyze(capsys, path, "--switches", steps[2], "--lower-is-better")) == (900, 1050)


def test_three_decimals_are_not_thousands(capsys):
    path = write({"acc": [f"{a:.3f}".replace(".", ",") for a in A]}, separator=";")
    assert headline(analyze(capsys, path, "--switches", 2)) == (9, 89.5)
    args = [path, "--switches", 2, "--lower-is-better", "--decimal"]
    assert [analyze(capsys, *args, mark)["mean_final_accuracy"] for mark in ("comma", "point")] == [89.5, 89500]
    path = write({"acc": [int(a) for a in A]}, steps=[*range(0, 1000, 125), "1.000"], separator=";")
    assert analyze(capsys, path, "--switches", 250)["task_ends"] == [250, 1000]


@pytest.mark.parametrize("order", [[1, 10, 11, *range(2, 10)], [10, 11, *range(1, 10)], range(1, 12)])
def test_files_are_ordered_as_a_person_counts(order, capsys):
    paths = [write({"Value": [50 + task] * 12}, f"task_{task}.csv", steps=range(12)) for task in order]
    assert analyze(capsys, *paths, "--switches", *range(1, 11))["final_accuracy"][-1] == list(range(51, 62))


def test_an_order_of_files_that_no_shell_gives_is_kept(capsys):
    paths = write({"Value": A}, "rotation_80.csv"), write({"Value": B}, "rotation_0.csv")
    assert headline(analyze(capsys, *paths, "--switches", 2)) == (9, 90)


@pytest.mark.parametrize(
    ("names", "columns", "named"),
    [
        (["a.csv", "b.csv"], {"task_1": A, "task_2": B}, "two runs"),
        (["seed_0.csv", "seed_1.csv"], {"acc": A}, "two runs"),
        (["tag-acc_avg.csv", "tag-acc_task_1.csv"], {"Value": A}, "an average"),
        (["tag-loss_1.csv", "tag-loss_2.csv"], {"Value": A}, "--lower-is-better"),
    ],
)
def test_files_that_are_not_the_tasks_accuracies(names, columns, named, capsys):
    assert named in error_of(capsys, "analyze", *(write(columns, name) for name in names), "--switches", 2)


@pytest.mark.parametrize("by_task", [False, True])
@pytest.mark.parametrize(
    ("labels", "columns"),
    [
        ([0, 1], []),
        (["task 1", "task 2", "average"], []),
        ([1, 2, ""], ["--columns", "acc"]),
        (["mnist", "fashion"], ["--columns", "mnist", "fashion"]),
        ([80, 0], ["--columns", "acc", 80, 0]),
    ],
)
def test_a_row_for_each_task(labels, columns, by_task, capsys):
    path = write_long(labels, by_task=by_task)
    assert headline(analyze(capsys, path, "--switches", 2, "--task-column", "set", *columns)) == (9, 90)
    assert "--task-column" in error_of(capsys, "analyze", path, "--switches", 2)


@pytest.mark.parametrize(
    ("labels", "args", "named"),
    [
        (["mnist", "fashion"], ["--task-column=set"], "'fashion', 'mnist'"),
        ([0, 2], ["--task-column=set"], "--columns"),
        ([-1, 0], ["--task-column=set"], "--columns"),
        (["", 1], ["--task-column=set"], "whose task is empty"),
        ([0, 1], ["--task-column=task"], "'set'"),
        ([0, 1], ["--task-column=set", "--columns", "acc", "loss"], "takes one of"),
    ],
)
def test_rows_whose_tasks_are_unclear(labels, args, named, capsys):
    assert named in error_of(capsys, "analyze", write_long(labels), "--switches", 2, *args)


def test_rows_that_share_a_step_and_an_epoch_are_not_lightnings(capsys):
    args = [write_long([1, 2], header="step,set,acc,epoch"), "--switches", 2, "--task-column", "set"]
    assert "--step-offset" in error_of(capsys, "analyze", *args)
    assert headline(analyze(capsys, *args, "--step-offset", 0)) == (9, 90)


def test_our_column_names_on_steps_that_restart(capsys):
    path = write({"train_task": [1] * 3 + [2] * 6, "task_1": A, "task_2": B}, steps=[1, 2, 3, *range(1, 7)])
    result = analyze(capsys, path, "--switches", 3)
    assert (result["task_ends"], headline(result)) == ([3, 9], (9, 90))


def test_a_switch_at_0_is_a_pretrained_task(capsys):
    path = write({"acc_1": A[2:], "acc_2": A[2:], "acc_3": B[2:]}, steps=range(7))
    result = analyze(capsys, path, "--switches", 0, 0)
    assert [(gap["task"], gap["reference"], gap["height"]) for gap in result["gaps"]] == [(1, 90, 9), (2, 90, 9)]
    assert "increasing" in error_of(capsys, "analyze", path, "--switches", 2, 0)
    assert "no value at step 0" in error_of(capsys, "analyze", write({"acc": A}, steps=range(1, 10)), "--switches", 0)


def write_wandb(keys, runs=("calm-sun-7",), step="trainer/global_step", steps=range(9)):
    """Built by hand in the shape of a chart's export, which only W&B's web page makes."""
    ends = ("", "__MIN", "__MAX")
    return write(
        {f"{run} - {key}{end}": keys[key] for run in runs for key in keys for end in ends}, "w.csv", step, steps
    )


def test_a_wandb_export_of_our_tags(capsys):
    scores = {"accuracy/task_1_train_shed": A, "accuracy/task_2_loss": B, "loss/task_1_train_shed": LOSS_A}
    keys = scores | {"stabgap/train_task": [1] * 3 + [2] * 6}
    assert headline(analyze(capsys, write_wandb(keys))) == (9, 90)
    assert "--switches" in error_of(capsys, "analyze", write_wandb(keys, steps=range(0, 27, 3)))
    assert headline(analyze(capsys, "w.csv", "--switches", 6)) == (9, 90)
    assert "counts calls" in error_of(capsys, "analyze", write_wandb(keys, step="Step"))
    assert "--columns" in error_of(capsys, "analyze", write_wandb(keys, runs=("a-1", "a-2")))
    assert headline(analyze(capsys, "w.csv", "--columns", *(f"a-2 - {key}" for key in list(keys)[:2]))) == (9, 90)
    path = write_wandb({"accuracy/task_1": A, "accuracy/task_2": B})
    assert "--step-offset" in error_of(capsys, "analyze", path, "--switches", 2)
    assert headline(analyze(capsys, path, "--switches", 2, "--step-offset", 0)) == (9, 90)


def test_a_sampled_wandb_history_keeps_its_order_of_tasks(capsys):
    keys = {"accuracy/task_1": B, "accuracy/task_2": A, "stabgap/train_task": [2] * 2 + [1] * 7}
    path = write({"_step": range(0, 27, 3)} | keys, step="trainer/global_step", steps=range(0, 18, 2))
    assert "between steps 2 and 4" in error_of(capsys, "analyze", path)
    result = analyze(capsys, path, "--switches", 4)
    assert (result["task_order"], headline(result)) == ([2, 1], (9, 90))
    path = write({"_step": range(9)} | keys, step="trainer/global_step", steps=range(0, 18, 2))
    assert analyze(capsys, path)["task_ends"] == [2, 16]

import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from stabgap_pl import GapMetricsCallback, PerIterationEvalCallback
from stabgap_pl.cli.main import main
from tests.models import TaskPerEpoch, eval_sets, trainer
from tests.runs import analyze, error_of, fit, metrics
from tests.tables import A, B

ROWS = list(enumerate(zip(A, B, strict=True)))


def table(header="step,task_1,task_2", line="{0},{1},{2}", rows=ROWS, shift=0, scale=1):
    return "\n".join([header, *(line.format(step + shift, a / scale, b / scale) for step, (a, b) in rows)]) + "\n"


def assert_worked_example(result):
    (gap,) = result["gaps"]
    assert gap["recovery"] == {"100": None, "99": 5, "98": 4, "97": 4}
    assert (gap["height"], gap["drop_slope"], result["mean_final_accuracy"]) == pytest.approx((9, -4.5, 90), abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(scale=100),
        table().replace(",", "\t"),
        table().replace(",", "  "),
        table().replace(",", ";").replace(".", ","),
        table(scale=100).replace(",", ";").replace(".", ",") + ";;\n",
        "\ufeff" + table().replace("\n", "\r\n"),
        table().upper(),
        table().replace("\n", "\n\n,,\n"),
        'Accuracy by step, "run" 7\n\n' + table(),
        "sep=;\n" + table().replace(",", ";"),
        table(rows=ROWS[::-1]),
        table(rows=ROWS + ROWS[:3]),
        table(line="{0}.0, {1}% , {2} %"),
        table(line='"{0}","{1}","{2}"').replace(".", ","),
        table(",Task 2 acc,Iteration,Task 1 acc,train_acc,note", "{0},{2},{0},{1},5,fine"),
        table("step,acc_0,acc_1,loss_0,loss_1,mean_acc", "{0},{1},{2},1,2,3").replace(",9.0,", ",n/a,"),
        table('"Step","run-7 - acc_1","run-7 - acc_1__MIN","run-7 - acc_2"', '"{0}","{1}","1","{2}"'),
        table("Step,trainer/global_step,acc_1,acc_2", "7{0},{0},{1},{2}", ROWS[1:], shift=-1),
        table("epoch,step,acc_1,acc_2", "0,{0},{1},\n0,{0},,{2}", ROWS[1:], shift=-1, scale=100),
        table("epoch,step,loss,eval_acc_1,eval_acc_2,eval_steps_per_second", "0,{0},2,,,\n0,{0},,{1},{2},5"),
        table("globalStep,train_task,task_0,task_1", "{0},1,{1},{2}"),
        table("step,train_task,task_1,task_2", "{0},0,{1},{2}"),
        table("step,train_task,task_1,task_2", "{0},mnist,{1},{2}"),
    ],
    ids=lambda text: repr(text[:45]),
)
def test_files_as_people_save_them(text, capsys):
    Path("c.csv").write_bytes(text.encode())
    assert_worked_example(analyze(capsys, "c.csv", "--switches", 2))


@pytest.mark.parametrize(
    ("text", "args", "named"),
    [
        (table(), [], "--switches"),
        (table(), ["--switches", 4, 2], "increasing"),
        (table(), ["--switches", 8], "before the end"),
        (table(rows=ROWS[1::2]), ["--switches", 2], "nearest: 1 and 3"),
        (table("n,a,b"), ["--switches", 2], "--step-column"),
        (table("step,mnist,fashion"), ["--switches", 2], "--columns"),
        (table("step,acc_top1,acc_top2"), ["--switches", 2], "--columns"),
        (table("Step,run-1 - acc,run-2 - acc"), ["--switches", 2], "--columns"),
        (table(), ["--switches", 2, "--columns", "task_9"], "'task_1', 'task_2'"),
        (table("step,acc,acc"), ["--switches", 2], "two columns"),
        (table("epoch,step,task_1,task_2", "0,{0},{1},{2}"), ["--switches", 2], "--step-offset"),
        (table("epoch,step,task_1,task_2", "0,{0},{1},{2}", ROWS[:3] + ROWS[2:]), ["--switches", 2], "--step-offset"),
        (table("epoch,step,acc_1,acc_2", "0.5,{0},{1},\n0.5,{0},,{2}"), ["--switches", 2], "--step-offset"),
        (table("step,train_task,task_1,seed", "{0},1,{1},0\n{0},1,{2},1"), ["--switches", 2], "different values"),
        (table() + "3,1,1\n", ["--switches", 2], "different values"),
        (table() + "9,oops,1\n", ["--switches", 2], "'oops'"),
        (table() + "1.001,1,1\n", ["--switches", 2], "thousands"),
        (table() + "mean,1,1\n", ["--switches", 2], "'mean'"),
        (table().replace(".", ","), ["--switches", 2], "decimal mark"),
        (table(line="{0},{1},0.5"), ["--switches", 2], "--scale"),
        (table(scale=0.1), ["--switches", 2], "--scale raw"),
        (table(), ["--switches", 2, "--window", 0], "window"),
        (table(), ["--switches", 2, "--plot", "c.csv"], ".png"),
        ("", [], "header"),
        ("step,acc\n", ["--switches", 2], "no rows"),
        (table("step,acc_0,acc_1,acc_2", "{0},,{1},{2}"), ["--switches", 2], "no numbers in 'acc_0'"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_ambiguity_is_refused_with_the_option_that_settles_it(text, args, named, capsys):
    Path("c.csv").write_text(text)
    assert named in error_of(capsys, "analyze", "c.csv", *args)


def test_options(capsys):
    Path("c.csv").write_text(table("n,fashion,mnist", "{0},{2},{1}", shift=5))
    args = ["c.csv", "--switches", 2, "--step-column", "n", "--step-offset", -5, "--columns", "MNIST", "fashion"]
    assert_worked_example(analyze(capsys, *args))
    assert analyze(capsys, *args, "--window", 1)["mean_height"] == 6
    assert analyze(capsys, *args, "--smoothing", 0.5)["gaps"][0]["reference"] == 65
    assert analyze(capsys, *args, "--lower-is-better")["gaps"][0]["minimum"] == 90


def test_the_reference_row_is_printed_and_a_likely_shift_pointed_out(capsys):
    Path("c.csv").write_text("step,acc\n" + "".join(f"{n},{a}\n" for n, a in enumerate([90, 90.2, 90.1, 70, 69, 85])))
    assert main(["analyze", "c.csv", "--switches", "3"]) == 0
    printed = capsys.readouterr().out
    assert "the row of step 3, with 70.00" in printed
    assert "--step-offset 1" in printed


def test_a_nan_loss_is_divergence(capsys):
    Path("c.csv").write_text(table("step,task_1,task_2,loss", "{0},{1},{2},0.5") + "9,9.8,9.8,nan\n")
    result = analyze(capsys, "c.csv", "--switches", 2)
    assert (result["status"], result["mean_height"]) == ("diverged", None)


def test_tensorboard_exports_one_file_a_task(capsys):
    for index in (1, 2):
        Path(f"{index}.csv").write_text(table("Wall time,Step,Value", "1.7e9,{0},{%d}" % index))  # noqa: UP031
    assert_worked_example(analyze(capsys, "1.csv", "2.csv", "--switches", 2))


def test_event_files_keep_every_point_and_may_end_in_half_a_record(capsys):
    with SummaryWriter("log") as writer:
        for step in range(12_000):
            writer.add_scalar("acc", 0.25 if step == 7777 else 0.75, step, new_style=step % 2)
    with next(Path("log").iterdir()).open("ab") as file:
        file.write(b"\x40" + bytes(15))
    (gap,) = analyze(capsys, "log", "--switches", 7000)["gaps"]
    assert (gap["height"], gap["time_to_min"], gap["max_spacing"]) == (50, 777, 1)


def test_lightnings_own_logs_give_the_callbacks_answer(capsys):
    class Validated(TaskPerEpoch):
        def val_dataloader(self):
            return [DataLoader(one, 101) for one in eval_sets()]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def train(root, *callbacks):
        model, loggers = Validated(), [CSVLogger(root, "csv"), TensorBoardLogger(root, "tb")]
        one = trainer(
            *callbacks, logger=loggers, max_epochs=3, val_check_interval=1, reload_dataloaders_every_n_epochs=1
        )
        one.fit(model)

    gaps = GapMetricsCallback(task_fn=lambda trainer, _: trainer.current_epoch)
    train("ours", PerIterationEvalCallback(eval_sets(), dirpath="run"), gaps)
    train("stock")
    expected = [(gap["reference"], gap["height"], gap["time_to_min"]) for gap in gaps.summary["gaps"]]
    for logger in ("csv", "tb"):
        for args in ([f"stock/{logger}/version_0", "--switches", 6, 12], [f"ours/{logger}/version_0"]):
            found = [(gap["reference"], gap["height"], gap["time_to_min"]) for gap in analyze(capsys, *args)["gaps"]]
            assert found == [pytest.approx(gap, abs=1e-4) for gap in expected]


@pytest.mark.filterwarnings("ignore:The run diverged")
@pytest.mark.parametrize("option", ["--gap.window=5", "--trainer.max_steps=20", "--model.optimizer.lr=1e30"])
def test_a_run_folder_gives_its_own_metrics(option, capsys):
    run = fit(option)
    assert analyze(capsys, run, "--plot", "run.pdf") == metrics(run)
    shutil.copy(run / "curves.csv", "alone.csv")
    gaps = [gap | {"boundary_change": None} for gap in metrics(run)["gaps"]]  # only metrics.json has that
    assert analyze(capsys, "alone.csv", "--window", metrics(run)["window"] or "all")["gaps"] == gaps
    assert analyze(capsys, "alone.csv")["status"] == metrics(run)["status"]
    assert "first on" in error_of(capsys, "analyze", run, "--columns", "task_2")


def test_names_stay_text(capsys):
    names = ["_$\\bad{$", "\x1b[31m<b>"]
    Path("c.csv").write_text(table(",".join(["step", *names])))
    assert main(["analyze", "c.csv", "--switches", "2", "--plot", "c.svg", "--columns", *names]) == 0
    assert "\x1b" not in capsys.readouterr().out
    assert names[0] in Path("c.svg").read_text()

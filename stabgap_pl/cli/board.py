"""`stabgap board`: TensorBoard, set up so that it cannot hide a gap."""

import time
from pathlib import Path

from stabgap_pl.cli.arguments import CommandParser
from stabgap_pl.errors import InputError
from stabgap_pl.limits import MAX_STEPS
from stabgap_pl.storage.escaping import for_shell
from stabgap_pl.storage.files import LOGS_FOLDER


def board(args: list[str]) -> int:
    parser = CommandParser(prog="stabgap board", description="Show runs in TensorBoard, with every point kept.")
    parser.add_argument("dir", nargs="?", type=Path, help="folder of runs (default: lightning_logs)")
    parser.add_argument("--port", type=int, help="default: the first free one from 6006")
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: this machine only)")
    options = parser.parse_args(args)
    if options.dir is not None and not options.dir.is_dir():
        raise InputError(f"There is no folder {options.dir}.")
    folder = options.dir or Path(LOGS_FOLDER)
    url = _launch(folder, options.host, options.port)
    # TensorBoard's own smoothing would flatten the dip.
    print(f"TensorBoard is at {url}?smoothing=0#timeseries (Ctrl-C stops it)")
    if not any(folder.rglob("*tfevents*")):
        print(
            f"{folder} has no TensorBoard events yet, so the page is empty until a run writes some. "
            f"A sweep's runs have none; `stabgap report {for_shell(folder)}` draws them."
        )
    print('To follow a run, press its reload arrow, or tick "Reload data" under its gear icon.', flush=True)
    while True:
        time.sleep(60)  # on Windows, Ctrl-C ends a sleep but not a wait for an event


def _launch(folder: Path, host: str, port: int | None) -> str:
    from tensorboard import program

    server = program.TensorBoard()
    server.configure(
        logdir=str(folder),
        host=host,
        port=port,
        samples_per_plugin={"scalars": MAX_STEPS + 1},  # by default it shows a sample of 1,000 points
        reload_interval=2,
    )
    try:
        return str(server.launch())
    except (program.TensorBoardServerException, OverflowError) as error:
        raise InputError(f"Cannot serve on {host}: {getattr(error, 'msg', error)}") from error

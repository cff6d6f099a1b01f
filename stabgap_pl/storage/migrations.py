"""From each stored version to the next. Each spells out the names of its time, so later changes cannot reach it."""

from typing import Any

from stabgap_pl.storage.packing import pack


def run_1_to_2(run: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only tasks in the order of their sets, and did not score the weights between them."""
    begun = len(run["task_ends"]) + (run["status"] != "finished")
    run = run | {"task_order": list(range(1, begun + 1)), "start_scores": []}
    if "gaps" in run:
        run["gaps"] = [gap | {"stretch": gap["train_task"], "boundary_change": None} for gap in run["gaps"]]
    return run


def run_2_to_3(run: dict[str, Any]) -> dict[str, Any]:
    """Version 2 lacked some metrics and defined others differently. Without `gaps`, readers measure the curves anew."""

    def without_gaps(results: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in results.items() if key != "gaps"}

    others = {name: without_gaps(results) for name, results in run.get("other_metrics", {}).items()}
    return without_gaps(run) | ({"other_metrics": others} if others else {})


def run_3_to_4(run: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, every score was exact."""
    return run | {"forward_share": 1.0, "adaptive": None}


def sweep_1_to_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Version 1's checks said too little, and it had one environment for all runs."""
    return {key: value for key, value in manifest.items() if key not in ("checked", "environment")}


def fit_1_to_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not say which code it had trained, and knew only our stream, which resumes at any step."""
    return state | {"contents": {}, "frozen": None, "in_eval_mode": None, "is_mid_epoch": True}


def boundaries_1_to_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had only the readings."""
    readings = state["marker"] or []
    marker = next((reading for reading in readings if reading is not None), None)
    return {"started": state["started"], "readings": readings, "after_batch": readings, "marker": marker}


def monitor_1_to_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 is the evaluation callback's state, with the rows as one float64 tensor."""
    record, conditions = state["record"], state["conditions"]
    names, sizes = map(list, zip(*conditions["eval_sets"], strict=True))
    tasks = [f"task_{task}" for task in range(1, len(names) + 1)]
    columns = ["step", "train_task", "lr", "loss", *tasks, *(f"raw_{task}" for task in tasks)]
    boundaries = boundaries_1_to_2(state["boundaries"])
    marker = boundaries["marker"]
    return {
        "run_id": record["run_id"],
        "diverged": record["diverged"],
        "closed": len(record["task_ends"]) == record["task"],
        "environment": record["environment"],
        "conditions": {key: value for key, value in conditions.items() if key != "eval_sets"},
        "set_sizes": sizes,
        "record": {
            **{key: record[key] for key in ("task_ends", "step", "lr", "loss")},
            "task_names": names,
            "task_order": list(range(1, record["task"] + 1)),
            "columns": {name: pack(values) for name, values in zip(columns, record["rows"].T.tolist(), strict=False)},
            "start_scores": {},
        },
        "markers": [] if marker is None else [(marker, record["task"])],
        "marker": marker,
        "held_scores": None,
        "boundaries": boundaries,
        **state["output"],
    }


def monitor_2_to_3(state: dict[str, Any]) -> dict[str, Any]:
    """Up to version 2, every score was exact."""
    return state | {"conditions": state["conditions"] | {"adaptive": False}, "held_row": None, "kept": []}


def monitor_3_to_4(state: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, there were no probes."""
    probes = {"tables": "{}", "ending": "null", "memory": {}, "lows": [], "step": 0, "measured": []}
    return state | {"conditions": state["conditions"] | {"probes": {}}, "probes": probes}

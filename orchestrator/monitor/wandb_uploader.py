"""A script that reads JSON lines: the run's settings, then its records. It runs in the run folder."""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_DATA_DIR", str(Path.cwd() / "wandb"))  # tables wait there until they are synced
    import wandb
    from requests.utils import get_netrc_auth

    start = json.loads(sys.stdin.readline())
    mode = start["mode"]
    if mode == "auto":
        has_key = os.environ.get("WANDB_API_KEY") or get_netrc_auth(wandb.Settings().base_url)
        mode = os.environ.get("WANDB_MODE") or ("online" if has_key else "offline")
    with wandb.init(
        id=start["id"],
        name=f"{Path.cwd().parent.name}/{Path.cwd().name}" if start["group"] else Path.cwd().name,
        project=start["project"],
        group=start["group"],
        config=start["config"],
        mode=mode,
        dir=Path.cwd(),
        resume="allow" if mode == "online" else None,
        # Its metadata and system figures would describe this script, not the run.
        settings=wandb.Settings(x_disable_meta=True, x_disable_stats=True, x_save_requirements=False, console="off"),
    ) as run:
        # wandb drops a repeated step of its own counter, and a resume repeats steps.
        run.define_metric("*", step_metric="step")
        for line in sys.stdin:
            record = json.loads(line)
            for name, rows in record.pop("tables").items():
                columns = list(dict.fromkeys(column for row in rows for column in row))
                data = [[row.get(column) for column in columns] for row in rows]
                record[f"tables/{name}"] = wandb.Table(columns=columns, data=data, allow_mixed_types=True)
            run.log(record)


if __name__ == "__main__":
    main()

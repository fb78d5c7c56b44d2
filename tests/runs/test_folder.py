"""Claiming a run folder, and writing and reading its log."""

import os
from pathlib import Path

import pytest

import vecpg
from vecpg.config.defaults import resolve
from vecpg.runs.folder import RunFolder, last_metrics, read_metrics, read_summary

RUN = Path("run")
LINES = [{"steps": steps, "seconds": steps / 10} for steps in (1, 2, 3)]


def open_folder(**options):
    return RunFolder("Env-v0", resolve({"run_dir": str(RUN)} | options))


def write_run():
    """A finished run with three lines. Returns the log's size after the first."""
    folder = open_folder()
    folder.write_config({"seed": 1})
    sizes = []
    for line in LINES:
        folder.log(line)
        sizes.append(folder.log_size)
    folder.write_summary({"steps": 3})
    folder.unlock()
    return sizes[0]


def test_going_back_to_a_checkpoint_drops_the_later_lines_and_the_summary():
    size = write_run()
    assert (read_metrics(RUN), read_summary(RUN)["steps"]) == (LINES, 3)
    folder = open_folder(resume=True)
    folder.truncate_log(size)
    folder.log(LINES[2])
    folder.unlock()
    assert (read_metrics(RUN), read_summary(RUN)) == ([LINES[0], LINES[2]], {})


def test_last_metrics_is_the_last_complete_line():
    assert last_metrics(RUN) is None
    write_run()
    assert last_metrics(RUN) == LINES[-1]
    with open(RUN / "metrics.jsonl", "a") as file:
        file.write('{"steps": 4, "sec')
    assert last_metrics(RUN) == LINES[-1]


def test_abandoning_removes_a_new_folder_and_leaves_a_resumed_one():
    folder = open_folder()
    folder.write_config({"seed": 1})
    folder.abandon()
    assert not RUN.exists()
    write_run()
    open_folder(resume=True).abandon()
    assert {"config.toml", "metrics.jsonl", "summary.json"} <= set(os.listdir(RUN))


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_with_other_files_is_refused_and_left_as_it_was(resume):
    RUN.mkdir()
    (RUN / "notes.txt").touch()
    with pytest.raises(vecpg.InputError, match="never overwrites"):
        open_folder(resume=resume)
    assert os.listdir(RUN) == ["notes.txt"]


def test_runs_that_start_in_the_same_second_get_different_folders(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "noon")
    for _ in range(3):
        RunFolder("ALE/Pong-v5", resolve({"algo": "ppo"})).unlock()
    stem = "ALE_Pong-v5-ppo-noon"
    assert sorted(os.listdir("runs")) == [stem, f"{stem}-2", f"{stem}-3"]

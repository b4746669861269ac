"""Where the processes of a run keep their recordings. Imports no numpy, so `run` may use it before the script."""

import itertools
import os
from pathlib import Path

METADATA_FILE = "metadata.jsonl"


def launched_rank() -> int:
    """The rank that torchrun, or a launcher like it, gave this process."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def process_folder(run_folder: Path, rank: int) -> Path:
    return run_folder / f"rank-{rank}"


def check_destination(run_folder: Path, rank: int) -> None:
    """Refuse a path where recording would disturb something else."""
    folder = process_folder(run_folder, rank)
    if os.path.lexists(run_folder) and not os.path.isdir(run_folder):
        raise NotADirectoryError(f"cannot record into {run_folder}: it exists and is not a folder")
    if os.path.lexists(folder) and not os.path.isfile(folder / METADATA_FILE):
        raise FileExistsError(f"cannot record into {run_folder}: {folder} exists and is not a recording")


def move_aside(folder: Path) -> Path:
    """Keep an earlier recording as earlier-N/rank-R beside it, and return the run folder that it now has."""
    run_folders = (folder.parent / f"earlier-{number}" for number in itertools.count(1))
    destination = next(each for each in run_folders if not os.path.lexists(each / folder.name))
    destination.mkdir(exist_ok=True)
    folder.rename(destination / folder.name)
    return destination

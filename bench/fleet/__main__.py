"""`python -m bench.fleet --data FOLDER`. It exits with 1 unless our policy wins every row."""

from __future__ import annotations

import argparse
import datetime
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import policies
from .replay import Cloud, Data, Scene

DEADLINES = (1.25, 1.5, 2, 4)  # times the on-demand run
RIVALS = {
    "CloudPITS": policies.baseline,
    "Cheapest per hour": policies.cheapest_per_hour,
    "On-demand only": policies.on_demand_only,
}


def scenes(data: Data, count: int, shared: bool, shift: int) -> Iterator[Scene]:
    """Start dates spread evenly over the price history, taking the regions in turn."""
    first, last = (datetime.date.fromisoformat(data.prices[at]["date"]) for at in (0, -1))
    regions = sorted({row["region"] for row in data.prices})
    for number in range(count):
        date = first + (last - first) * number / count + datetime.timedelta(shift)
        yield Scene(data, date.isoformat(), regions[number % len(regions)], shared)


def outcome(runs: Sequence[Cloud], times: float) -> tuple[float, int]:
    """The mean cost in dollars, and how many runs were in time."""
    in_time = sum(run.now <= times * run.scene.on_demand_s for run in runs)
    return statistics.fmean(run.bill for run in runs) / 1e6, in_time


def compare(dates: Sequence[Scene], history: bool) -> bool:
    rivals = [[policy(scene) for scene in dates] for policy in RIVALS.values()]
    columns = ["Deadline", "Ours", *RIVALS, "Bound", "Gap"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    won = True
    for times in DEADLINES:
        runs = [policies.ours(scene, times * scene.on_demand_s, history) for scene in dates]
        bound = statistics.fmean(scene.bound(times * scene.on_demand_s) for scene in dates) / 1e6
        (cost, in_time), *others = results = [outcome(each, times) for each in (runs, *rivals)]
        won &= in_time == len(dates) and all(cost <= c for c, n in others if n == len(dates))
        cells = " | ".join(f"${cost:.2f} ({in_time})" for cost, in_time in results)
        print(f"| {times:g} | {cells} | ${bound:.2f} | {cost / bound - 1:.1%} |", flush=True)
    return won


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds gcp/ and bamboo/")
    parser.add_argument("--dates", type=int, default=40, help="how many start dates")
    parser.add_argument("--shift", type=int, default=0, help="days to add to each, for a new set")
    parser.add_argument("--no-history", action="store_true", help="ours must measure the types")
    options = parser.parse_args()
    data, won = Data.read(options.data), True
    print(f"Mean cost, and in brackets how many of {options.dates} runs met the deadline.")
    for shared, title in (
        (False, "Each type has its own trace"),
        (True, "All types share a trace"),
    ):
        print(f"\n{title}:\n")
        dates = list(scenes(data, options.dates, shared, options.shift))
        won &= compare(dates, not options.no_history)
    sys.exit(not won)


if __name__ == "__main__":
    main()

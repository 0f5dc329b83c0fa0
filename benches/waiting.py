"""How long a GPU takes to get on a busy cluster.

Time runs 30 times faster than at a site: a minute here stands for half an hour, for Slurm and the jobs alike.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import FOLDER, ROUNDS, STAND_IN, TESTBED, load, report, run, table, wait_until

SLURM_CLUSTER = Path(__file__).parent.parent / "tests/testbed/slurm-cluster"
SCHEDULING = "sched_interval=1,batch_sched_delay=0,bf_interval=2,bf_window=2880,bf_resolution=2"
# The shapes of other people's jobs, and how common each is.
SHAPES = {"--gres=gpu:1": 45, "--gres=gpu:2": 15, "--gres=gpu:4": 25, "--nodes=2 --gres=gpu:4": 15}
BACKLOG = 8
# At this pace they ask for about as many GPU-minutes as the eight GPUs have.
SECONDS_BETWEEN_JOBS = 95
LONGEST_WAIT = 3600
# Four hours, and the 30 minutes that llmjob accepts by default.
MINUTES, LEAST_MINUTES = 8, 1
IN_GAPS = f"--time {MINUTES}m --time-min {LEAST_MINUTES}m --for {MINUTES}m"
# Each is evaluated for five minutes, and every way asks for jobs of four hours.
CHECKPOINTS, EVALUATION = "a b c d e", "sleep 10"


@dataclass
class Cluster:
    folder: Path

    def on_login(self, user: str, line: str) -> str:
        return run(f"{SLURM_CLUSTER} exec {self.folder} login {user} -- {line}")

    def llmjob(self, arguments: str) -> str:
        return run(f"env PATH={self.folder}/bin:{os.environ['PATH']} LLMJOB_HOME={self.folder}-home llmjob {arguments}")


@contextmanager
def own_cluster(name: str) -> Iterator[Cluster]:
    settings = f"CLUSTER_PATH={FOLDER}/bin/ CLUSTER_SHARE={TESTBED} CLUSTER_CONF=SchedulerParameters={SCHEDULING}"
    try:
        run(f"env {settings} CLUSTER_PARTITIONS='PartitionName=gpu Default=YES' {SLURM_CLUSTER} up {FOLDER / name}")
        yield Cluster(FOLDER / name)
    finally:
        run(f"{SLURM_CLUSTER} down {FOLDER / name}")


def submit_another(cluster: Cluster, dice: random.Random) -> None:
    [shape] = dice.choices(list(SHAPES), list(SHAPES.values()))
    minutes = dice.randint(1, 12)
    seconds = round(minutes * 60 * dice.uniform(0.3, 1))
    cluster.on_login("bob", f"sbatch {shape} --mem=1G --time={minutes} --output=/dev/null --wrap='sleep {seconds}'")


def keep_busy(cluster: Cluster, dice: random.Random, done: threading.Event) -> None:
    while not done.wait(dice.expovariate(1 / SECONDS_BETWEEN_JOBS)):
        submit_another(cluster, dice)


def by_sbatch(cluster: Cluster) -> float:
    """Counts only until the job starts, as if its engine and its tunnel took no time."""
    started = time.monotonic()
    cluster.on_login("alice", f"sbatch --gres=gpu:1 -c 4 --mem=1G --time={MINUTES} --output=started --wrap=true")
    wait_until((cluster.folder / "home/alice/started").exists, LONGEST_WAIT)
    return time.monotonic() - started


def by_llmjob(cluster: Cluster) -> float:
    started = time.monotonic()
    url = cluster.llmjob(f"serve {STAND_IN} --on cluster {IN_GAPS} --port auto --detach")
    try:
        load(url.split("/")[2], 1, 0, max_tokens=1)
        return time.monotonic() - started
    finally:
        cluster.llmjob("stop")


def in_one_job(cluster: Cluster) -> float:
    return evaluate(cluster, [f"--each {CHECKPOINTS} {IN_GAPS}"])


def in_a_job_each(cluster: Cluster) -> float:
    return evaluate(cluster, [f"{model} --time {MINUTES}m" for model in CHECKPOINTS.split()])


def in_a_gap_each(cluster: Cluster) -> float:
    return evaluate(cluster, [f"{model} {IN_GAPS}" for model in CHECKPOINTS.split()])


def evaluate(cluster: Cluster, runs: list[str]) -> float:
    started = time.monotonic()
    for arguments in runs:
        cluster.llmjob(f"run {arguments} --command 'stand-in --port {{port}}' --on cluster --port auto -- {EVALUATION}")
    return time.monotonic() - started


def replay(seed: int, way: Callable[[Cluster], float]) -> float:
    dice, done = random.Random(seed), threading.Event()
    with own_cluster(f"{way.__name__}{seed}") as cluster, ThreadPoolExecutor() as background:
        for _ in range(BACKLOG):
            submit_another(cluster, dice)
        pause = dice.uniform(30, 150)
        others = background.submit(keep_busy, cluster, dice, done)
        try:
            time.sleep(pause)
            return way(cluster)
        finally:
            done.set()
            others.result()


def replay_each(ways: dict[str, Callable[[Cluster], float]]) -> dict[str, list[float]]:
    with ThreadPoolExecutor(len(ways) * ROUNDS) as clusters:
        replays = {name: [clusters.submit(replay, seed, way) for seed in range(ROUNDS)] for name, way in ways.items()}
    seconds = {name: [one.result() for one in rounds] for name, rounds in replays.items()}
    table({"seconds": seconds})
    for name, waits in seconds.items():
        print(f"{name:22}", *(f"{wait:6.0f}" for wait in waits))
    return seconds


def queue() -> None:
    """From the command to the first token, behind other people's jobs. Each round's workload has its own seed."""
    seconds = replay_each({"sbatch": by_sbatch, "llmjob": by_llmjob})
    report("the wait, of a plain job's", seconds["llmjob"], seconds["sbatch"], at_most=0.25)


def checkpoints() -> None:
    """A script for each of five checkpoints, on the same clusters: in one job, and in one job after another."""
    seconds = replay_each({"run --each": in_one_job, "a job for each": in_a_job_each, "a gap for each": in_a_gap_each})
    ours, plain, in_gaps = seconds.values()
    report("the time, of a plain job for each", ours, plain, at_most=0.5)
    report("the time, of a job for each that takes gaps too", ours, in_gaps, at_most=1)

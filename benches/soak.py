"""Mixed load with random faults: soak.py SECONDS SEED. Run it through scripts/soak."""

import os
import random
import signal
import sys
import threading
import time
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path

from clients import MIX, Client
from harness import STAND_IN, endpoint, find_role, megabytes, run, status, wait_until

SECONDS, SEED = map(int, sys.argv[1:])
WALLTIME = min(60, SECONDS // 2)
# The load stops after each, so that what the gateway holds can be counted at rest.
PHASES = 4
# In MB above the gateway's size at rest, which counts its executable.
PEAK_SLACK = 60
# What may come and go with a job's overlap, a query, or the allocator's mood.
SLACK = {"MB": 15, "descriptors": 8, "tasks": 16, "relay's MB": 15, "relay's descriptors": 8, "agent's MB": 15}
# It may keep a connection to each of its two engines for each client.
SLACK["agent's descriptors"] = 2 * len(MIX)

outcomes: Counter[str] = Counter()
faults: list[str] = []


def keep_asking(client: Client, address: str, dice: random.Random, until: float) -> None:
    while time.monotonic() < until:
        try:
            client(address, dice)
            outcomes[client.__name__] += 1
        except Exception as error:  # noqa: BLE001
            faults.append(f"{client.__name__}: {error!r}")
            return


def child_of(pid: int) -> int:
    return int(run(f"pgrep -n -P {pid}"))


def is_ready() -> bool:
    now = status("soak")
    if now["state"] in ("ended", "detached"):
        sys.exit(f"the endpoint is {now['state']}: {now['detail']}")
    # Jobs that never become ready are rightly given up, so a successor is left to finish loading.
    loading = any(job["state"] != "ended" and not job["ready_at"] for job in now["jobs"])
    return bool(now["state"] == "ready" and not loading)


def endings() -> list[str]:
    """A job whose agent was killed has failed. One that was renewed was released, or met its walltime."""
    return [job["reason"] for job in status("soak")["jobs"] if job["state"] == "ended"]


def kill(victim: str, supervisor: int) -> None:
    """The victim may have gone by itself, at a renewal."""
    wait_until(is_ready)
    if victim == "agent" and endings()[-1:] == ["failed"]:
        return  # Every other job is left to live until it is renewed.
    with suppress(RuntimeError, ProcessLookupError):
        parent = {"engine": lambda: find_role("process-tree"), "ssh": lambda: supervisor}.get(victim)
        os.kill(child_of(parent()) if parent else find_role(victim), signal.SIGKILL)
        outcomes[f"killed {victim}"] += 1


def change(dice: random.Random) -> None:
    """Of the two engines, one may come and go. So may a second model, which nobody asks for."""
    wait_until(is_ready)
    now = status("soak")
    extra = "--remove extra" if len(now["models"]) > 1 else "--add extra"
    flags = dice.choice([f"--replicas {dice.choice([1, 2, 2])}", "--for +1m", extra])
    run(f"llmjob set soak {flags}")
    outcomes[f"set {flags.split()[0]}"] += 1


def metric(address: str, name: str) -> float:
    lines = urllib.request.urlopen(f"http://{address}/metrics").read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"llmjob_{name}"))


def holdings_at_rest(address: str, supervisor: int) -> dict[str, float] | None:
    """Only the supervisor lasts the whole run. The others show just what they leak between two kills."""
    if not is_ready() or metric(address, "in_flight"):
        return None
    held = {"tasks": metric(address, "tasks")}
    with suppress(RuntimeError, OSError, StopIteration):  # A job may just be ending.
        for whose, pid in {"": supervisor, "relay's ": find_role("relay"), "agent's ": find_role("agent")}.items():
            held[f"{whose}MB"] = round(megabytes(pid, "VmRSS"))
            held[f"{whose}descriptors"] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
        return held
    return None


print(f"{SECONDS} s with seed {SEED}")
dice, victims, rests = random.Random(SEED), list[str | None](), []
with endpoint("soak", f"{STAND_IN} --on cluster --replicas 2 --time {WALLTIME}s --for 1d") as address:
    supervisor = status("soak")["pid"]
    for phase in range(PHASES):
        until = time.monotonic() + SECONDS / PHASES
        threads = [
            threading.Thread(target=keep_asking, args=(client, address, random.Random(dice.random()), until), daemon=True)
            for client in MIX
        ]
        for thread in threads:
            thread.start()
        while (pause := dice.uniform(2, 8)) < until - time.monotonic():
            time.sleep(pause)
            victims = victims or dice.sample(["engine", "agent", "ssh", "relay", None], 5)
            if victim := victims.pop():
                kill(victim, supervisor)
            else:
                change(dice)
        for thread in threads:
            thread.join()
        rests.append(wait_until(lambda: holdings_at_rest(address, supervisor)))
        print(f"at rest after phase {phase + 1}: {rests[-1]}")
    reasons = Counter(endings())
    print(f"jobs by how they ended: {dict(reasons)}; {metric(address, 'recoveries'):.0f} streams recovered")
    print(f"the gateway's peak: {(peak := megabytes(supervisor, 'VmHWM')):.0f} MB")

print(dict(sorted(outcomes.items())))
faults += [f"{what} grew" for what, slack in SLACK.items() if rests[-1][what] > rests[0][what] + slack]
faults += [f"no {client.__name__} request ended well" for client in set(MIX) if not outcomes[client.__name__]]
faults += [] if reasons["released"] + reasons["walltime"] else ["no job was renewed"]
faults += ["the gateway held a stalled client's answer"] if peak > rests[0]["MB"] + PEAK_SLACK else []
sys.exit("\n".join(faults) or None)

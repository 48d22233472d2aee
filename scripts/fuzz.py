"""Damage logs at random, and report each that gives a traceback or takes too long.

    python scripts/fuzz.py [--seconds 600] [--seed 0] [LOG ...]

It starts from the tests' logs of every text format, and from any that are named. Each failure is saved as
fuzz-N.log in the working folder. Needs a Unix.
"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import runlore
from runlore.readers import text
from runlore.render.terminal import Screen, report_text

MOST_SECONDS = 10
NUMBERS = ["nan", "-inf", "0", "-1", "1e999", "1e-999", "9" * 40, "1,000", "0,5", "1e18", "3/0", "1K", ""]
PATCHES = [
    *"\n\r\0\b\t ,;:|=/#%\"'{}[]()-.",
    "Epoch 0 ",
    "step ",
    "val ",
    "loss",
    "\x1b[",
    "\ue001",
    "\u0663",
]
ENDING = """Saving checkpoint to out/5.pt
[rank1]: Traceback (most recent call last):
  File "train.py", line 9, in <module>
RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB
Gradient overflow. Skipping step, loss scaler 0 reducing loss scale to 0.5
"""


def samples() -> list[str]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import pandas

    from logs import closed, descent, make_state
    from printed_logs import ENGINES, LOOPS

    state = closed(make_state(200, every=10, evaluations={"eval_loss": descent}, eval_every=50))
    frame, rows = pandas.DataFrame(state["log_history"]), state["log_history"]
    bars = "".join(
        f"\r 5%|# | {r['step']}/200 [00:{n:02}<01:00]{r | {'step': None}}\n" for n, r in enumerate(rows)
    )
    return [
        *LOOPS.values(),
        *(log for logs in ENGINES.values() for log in logs),
        *(frame.to_json(orient=orient) for orient in ("columns", "records", "split")),
        frame.assign(
            run="a", split=["train", "val"] * (len(frame) // 2) + ["test"] * (len(frame) % 2)
        ).to_csv(),
        frame.melt("step", var_name="key").dropna().to_csv(sep=";", decimal=","),
        frame.to_json(orient="records", lines=True),
        json.dumps(state, indent=2),
        bars,
        ENDING,
    ]


def damaged(log: str, others: list[str], chance: random.Random) -> str:
    for _ in range(chance.choice([1, 1, 2, 4, 10])):
        place, lines = chance.randrange(len(log) + 1), log.splitlines(keepends=True)
        match chance.randrange(8):
            case 0:
                log = log[:place] + chance.choice(PATCHES) + log[place + chance.choice([0, 1, 20]) :]
            case 1 | 2:
                share, new = chance.choice([0.02, 0.2, 1]), chance.choice(NUMBERS)
                log = re.sub(
                    r"\d[\d.]*", lambda old, s=share, n=new: n if chance.random() < s else old[0], log
                )
            case 3:
                log = "".join(chance.sample(lines, chance.randint(0, len(lines))))
            case 4:
                log = (
                    log[:place]
                    + chance.choice([*others, ENDING, log])[: chance.choice([200, 20_000])]
                    + log[place:]
                )
            case 5:
                log = log[:place] if chance.random() < 0.5 else log[place:]
            case 6:
                log = log[:place] + log[place : place + chance.choice([1, 2, 5, 30])] * 3000 + log[place:]
            case _:
                log = "".join(line for line in lines if chance.random() < 0.7)
    return log[:300_000]


def too_slow(*_) -> None:
    raise AssertionError(f"over {MOST_SECONDS} seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    asked, counts, places = parser.parse_args(), Counter(), set()
    logs = samples() + [path.read_text(errors="replace")[:30_000] for path in asked.logs]
    chance, end, slowest = random.Random(asked.seed), time.monotonic() + asked.seconds, 0.0
    warnings.simplefilter("error", RuntimeWarning)
    signal.signal(signal.SIGALRM, too_slow)
    with tempfile.TemporaryDirectory() as folder:
        while (start := time.monotonic()) < end:
            (path := Path(folder, "log")).write_text(log := damaged(chance.choice(logs), logs, chance))
            # Half are streamed in small pieces, as a long log is in large ones.
            text._SAMPLE, text.CHUNK = chance.choice([(1 << 20, 1 << 18), (500, 1999)])
            signal.alarm(MOST_SECONDS)
            try:
                report_text(report := runlore.explain(path), Screen())
                json.dumps(report.to_dict(), allow_nan=False)
                counts["read"] += 1
            except runlore.RunloreError:
                counts["refused"] += 1
            except Exception as error:
                counts["failed"] += 1
                frames = [
                    frame
                    for frame in traceback.extract_tb(error.__traceback__)
                    if "runlore" in frame.filename
                ]
                if (place := (frames[-1].filename, frames[-1].lineno)) not in places:
                    places.add(place)
                    Path(name := f"fuzz-{len(places)}.log").write_text(log)
                    print(f"{name}: {error!r} at {place[0]}:{place[1]}: {frames[-1].line}", flush=True)
            signal.alarm(0)
            slowest = max(slowest, time.monotonic() - start)
    print(
        f"{counts['read']:,} read, {counts['refused']:,} refused, {counts['failed']:,} failed; slowest "
        f"{slowest:.1f} s"
    )
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()

"""Usage: scores.py TABLE. Fails unless the table's report has scikit-learn's scores, and SciPy's intervals."""

import csv
import json
import sys
from functools import partial
from pathlib import Path

from scipy import stats
from sklearn.metrics import accuracy_score, cohen_kappa_score, f1_score

with open(sys.argv[1], newline="") as table:
    gold, answers = zip(*((row["truth"], row["answer"]) for row in csv.DictReader(table)), strict=True)
[ours] = json.loads(Path(f"{sys.argv[1]}.about.json").read_text())["scores"]
codes = [[ord(label) for label in labels] for labels in (gold, answers)]

right = int(accuracy_score(*codes, normalize=False))
wilson = stats.binomtest(right, len(gold)).proportion_ci(method="wilson")
expected = [("accuracy", right / len(gold), wilson, 1e-6)]
for name, score in {"macro_f1": partial(f1_score, average="macro"), "kappa": cohen_kappa_score}.items():
    resampled = stats.bootstrap(codes, score, paired=True, vectorized=False, method="percentile", n_resamples=2000, rng=1)
    expected.append((name, score(*codes), resampled.confidence_interval, 0.01))

for name, value, interval, tolerance in expected:
    print(name, ours[name], value, interval)
    assert abs(ours[name]["value"] - value) < 1e-12
    assert abs(ours[name]["low"] - interval.low) < tolerance and abs(ours[name]["high"] - interval.high) < tolerance

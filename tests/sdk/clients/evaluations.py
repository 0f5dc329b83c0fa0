import json
import os
import subprocess
import sys
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

os.environ |= {"HF_HUB_OFFLINE": "1", "LOCAL_BASE_URL": os.environ["OPENAI_BASE_URL"], "LOCAL_API_KEY": "none"}

task = inspect_ai.Task(dataset=[Sample("What is the capital of France?", target="Paris")], scorer=includes())
[log] = inspect_ai.eval(task, model="openai-api/local/chat", temperature=0, max_tokens=16, display="none")
assert log.results.scores[0].metrics["accuracy"].value == 1, log

rows = [("One, two, three, four,", "five"), ("January, February, March, April,", "May")]
lines = (json.dumps({"text": text, "next": word, "choices": ["cheese", word]}) for text, word in rows)
Path("rows.jsonl").write_text("\n".join(lines))
common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
tasks = {
    "written": {
        "output_type": "generate_until",
        "doc_to_target": " {{next}}",
        "generation_kwargs": {"until": [","], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    },
    "chosen": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 1,
        "metric_list": [{"metric": "acc"}],
    },
}


def evaluate(name):
    Path(f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text"} | common | tasks[name]))
    model = f"model=chat,base_url={os.environ['OPENAI_BASE_URL']}/completions,tokenizer={os.environ['TOKENIZER']}"
    line = f"-m lm_eval --model local-completions --model_args {model},tokenized_requests=False,max_retries=1"
    line += f" --include_path . --tasks {name} --output_path {name}"
    return subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, check=False)


def score(name, metric):
    done = evaluate(name)
    assert done.returncode == 0, done.stderr
    [results] = Path(name).rglob("results*.json")
    return json.loads(results.read_text())["results"][name][f"{metric},none"]


assert score("written", "exact_match") == 1
if os.environ["ENGINE"] == "vllm":
    assert score("chosen", "acc") == 1
else:
    done = evaluate("chosen")
    assert done.returncode and "--engine vllm would" in done.stderr, done.stderr

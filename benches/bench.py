"""The benchmarks behind docs/performance.md. Run them through scripts/bench."""

import sys

from engines import llamacpp, ollama, start, vllm
from footprint import batch, download, footprint
from media import decoding, many_pictures, pictures, recordings
from paths import paths, wan
from routing import prefixes, replicas, scale
from starts import shared_llamacpp, shared_vllm
from studies import study_llamacpp, study_vllm
from waiting import checkpoints, queue

ON_ENGINES = (llamacpp, ollama, prefixes, start, shared_llamacpp, shared_vllm, vllm, study_llamacpp, study_vllm)
ON_MOCKS = (paths, wan, queue, checkpoints, footprint, replicas, scale, batch, download)
OF_MEDIA = (pictures, recordings, decoding, many_pictures)
BENCHMARKS = {one.__name__: one for one in (*ON_MOCKS, *ON_ENGINES, *OF_MEDIA)}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"there is no benchmark {unknown.pop()}: choose from {', '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()

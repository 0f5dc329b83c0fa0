"""Serve a language model from a Slurm or Kubernetes GPU allocation.

Each function runs the `llmjob` command. Its keywords are that command's options, with `for_` for `--for`.
"""

from llmjob._batch import batch
from llmjob._command import Error, UsageError
from llmjob._endpoint import Endpoint, connect, ls
from llmjob._serve import aserve, serve

__all__ = ["Endpoint", "Error", "UsageError", "aserve", "batch", "connect", "ls", "serve"]

"""`python -m llmjob`, for an environment whose programs are not on PATH."""

import os
import sys

from llmjob._command import executable

os.execv(executable(), ["llmjob", *sys.argv[1:]])

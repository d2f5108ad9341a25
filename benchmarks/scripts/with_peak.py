"""`with_peak.py FILE ARGUMENT...` runs as `python ARGUMENT...` would, and writes its peak bytes.

Those are what torch allocated on the GPU, or else the process's resident memory.
"""

import resource
import runpy
import sys
from pathlib import Path

import torch

file, *words = sys.argv[1:]
try:
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
finally:
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_gpu = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()
    Path(file).write_text(str(on_gpu or resident))

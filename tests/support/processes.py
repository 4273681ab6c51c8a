import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_DRIVER = {"OCL_ICD_VENDORS": "/nonexistent"}


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment, timeout=120)

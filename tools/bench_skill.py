"""The released name of benchmarks/skill.py."""

import sys
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).resolve().parents[:2])  # the tools, and common
from benchmarks import skill

sys.modules[__name__] = skill

"""Prints pip constraints that hold each dependency at the lowest version that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if (found := re.match(r"([\w.-]+)>=([\w.]+)", requirement)) is None:
        sys.exit(f"'{requirement}' has no lowest version; write it as NAME>=VERSION")
    print(f"{found[1]}=={found[2]}")

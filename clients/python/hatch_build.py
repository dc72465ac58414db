"""Gives the package its copy of the schema while it is built, so that the repository needs none."""

import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KitSql(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # An unpacked source distribution has its copy already.
        if not (root / "PKG-INFO").exists():
            (root / "src/sendonce/testing/kit.sql").write_bytes(subprocess.check_output(root / "../../scripts/kit-sql"))

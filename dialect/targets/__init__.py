"""What each chip can do."""
# ruff: noqa: F403

from tilewright.dialect.targets.registry import *
from tilewright.dialect.targets.target import *

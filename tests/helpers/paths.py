import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
PROGRAM = str(Path(sys.executable).with_name("lora-atlas"))

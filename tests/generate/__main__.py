from pathlib import Path

from tests.generate import GENERATED

ROOT = Path(__file__).parents[2]

for path, render in GENERATED.items():
    (ROOT / path).write_text(render(), encoding="utf-8")

"""What `scripts/gpu-check` runs."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACK = ROOT / ".gpu-pack"
WORK = ROOT / ".gpu-work"

"""Set up a private environment in .venv, then run buildprof or its tests there.

python run.py diagnose --example mesh --budget 10s
python run.py test
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extras: str) -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamp = ROOT / ".venv" / f"installed-{extras}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print("Installing buildprof and TensorRT-RTX into .venv (once) ...", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    if subprocess.call(
        [PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[{extras}]"], stdout=sys.stderr
    ):
        sys.exit("The installation failed. It needs Python 3.10 or later, on Linux or Windows.")
    stamp.write_text(wanted)


def main() -> None:
    testing = sys.argv[1:2] == ["test"]
    install("rtx,dev" if testing else "rtx")
    command = [
        str(PYTHON),
        "-m",
        *(["pytest", *(sys.argv[2:] or ["-n", "2"])] if testing else ["buildprof", *sys.argv[1:]]),
    ]
    if testing:
        os.chdir(ROOT)
    if os.name != "nt":
        os.execv(PYTHON, command)  # so that signals reach buildprof itself
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()

"""Other projects' files that tests check against. They are fetched from PyPI into an ignored folder."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import pytest

_CACHE = Path(__file__).parents[1] / ".pytest_cache" / "wheels"
_OFFLINE = ("NewConnectionError", "ConnectTimeoutError", "NameResolutionError", "ProxyError", "ReadTimeoutError")


def unpacked(requirement, *pip_options):
    """The folder that holds a wheel's files. Nothing is installed, and no dependency comes with it."""
    folder = _CACHE / f"{requirement.replace('==', '-')}-{sys.implementation.cache_tag}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
        if not folder.is_dir():
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=1"]
            done = subprocess.run([*pip, *pip_options, "-d", scratch, requirement], capture_output=True, text=True)
            if done.returncode and any(word in done.stderr for word in _OFFLINE):
                pytest.skip(f"{requirement} cannot be fetched, because this machine is offline")
            assert done.returncode == 0, done.stderr
            shutil.unpack_archive(next(Path(scratch).glob("*.whl")), Path(scratch, "files"), "zip")
            Path(scratch, "files").rename(folder)
    return folder

"""Debian packages that the slow tests need, installed on first use."""

import fcntl
import os
import shutil
import subprocess


def has_apt():
    return shutil.which("apt-get") is not None


def install(*packages):
    """Install them, through sudo for an ordinary user."""
    if not has_apt():
        raise RuntimeError(f"This test needs what Debian calls {', '.join(packages)}. Install that first.")
    sudo = ["sudo"] if os.geteuid() else []
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    with open(__file__) as turn:  # Test processes take turns, as apt does not wait for its lists' lock.
        fcntl.flock(turn, fcntl.LOCK_EX)
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *packages], check=True)

"""A small file system that can really be filled: a tmpfs, where mounting one is permitted."""

import contextlib
import errno
import os
import shutil
import subprocess


class Disk:
    def __init__(self, folder, megabytes):
        self._folder = folder
        self._megabytes = megabytes
        self._ballast = folder / "ballast"
        owner = folder.stat()
        options = f"size={megabytes}m,mode=700,uid={owner.st_uid},gid={owner.st_gid}"
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
        self.is_mounted = subprocess.run(command, capture_output=True).returncode == 0

    def fill(self):
        """Take all of the space that is free now. Shrinking it first is only quicker."""
        assert self.is_mounted, "only a file system of our own may be filled"
        if not self._ballast.exists():
            self._resize(shutil.disk_usage(self._folder).used // 2**20 + 4)
        with self._ballast.open("ab") as ballast:
            while free := (status := os.statvfs(self._folder)).f_bavail * status.f_frsize:
                try:
                    size = os.fstat(ballast.fileno()).st_size
                    os.posix_fallocate(ballast.fileno(), size, min(free, 16 * 1024 * 1024))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def free(self):
        with contextlib.suppress(FileNotFoundError):
            self._ballast.unlink()
        self._resize(self._megabytes).check_returncode()

    def _resize(self, megabytes):
        command = ["mount", "-o", f"remount,size={megabytes}m", self._folder]
        return subprocess.run(command, capture_output=True)

    def close(self):
        if self.is_mounted:
            subprocess.run(["umount", "--lazy", self._folder], check=True)

"""A cache of XLA's compiled programs that outlasts the process.

TensorFlow raises on a damaged entry, and never deletes one. The backend therefore gets a private
directory with links to the entries whose checksum matches. At exit its new files are stored.
"""

import atexit
import contextlib
import hashlib
import importlib
import importlib.metadata
import os
import platform
import shutil
import tempfile
import time
import zlib
from pathlib import Path

import keras
import platformdirs

SIZE_VARIABLE = "MINE_IB_CACHE_MB"
DEFAULT_SIZE_MB = 256
"""Holds about a hundred training steps, and takes a fraction of a second to verify."""

ABANDONED_SECONDS = 30 * 24 * 3600
"""The age from which a private directory is taken to be left by a killed process."""


def enable_compile_cache(directory: str | os.PathLike[str] | None = None) -> Path | None:
    """Keep compiled steps on disk, so that the next run of a program does not compile them again.

    This sets a flag of the backend for the whole process, so call it before anything is compiled.
    The environment variable `MINE_IB_CACHE_MB` limits the size. Its default is 256, and 0 disables
    the cache. Nothing changes on PyTorch, if the backend already has a cache directory, or if
    `directory` cannot be written.

    Args:
        directory: The cache directory. The default is `mine_ib` in the user's cache directory. It
            holds machine code, so other users must not be able to write to it.

    Returns:
        The directory of the entries, or None if nothing changed.

    Example:
        >>> mine_ib.enable_compile_cache()  # doctest: +SKIP
    """
    size = os.environ.get(SIZE_VARIABLE, str(DEFAULT_SIZE_MB))
    if not size.isdecimal():
        raise ValueError(f"{SIZE_VARIABLE} must be a whole number of megabytes. Received: {size!r}")
    backend = keras.backend.backend()
    if not int(size) or backend == "torch" or _has_backend_cache():
        return None
    # XLA compiles for the host's processor, and a home directory can be shared by several hosts.
    context = (platform.node(), importlib.metadata.version(backend), os.environ.get("XLA_FLAGS"))
    root = Path(directory or platformdirs.user_cache_path("mine_ib")).absolute() / "xla"
    cache = CompileCache(root, repr(context), int(size) * 10**6)
    try:
        private_directory = cache.link_entries()
    except OSError:
        return None
    atexit.register(cache.store_entries, private_directory)
    _set_backend_cache(private_directory)
    return root


def _has_backend_cache() -> bool:
    if keras.backend.backend() == "jax":
        return bool(importlib.import_module("jax").config.jax_compilation_cache_dir)
    return "tf_xla_persistent_cache_directory" in os.environ.get("TF_XLA_FLAGS", "")


def _set_backend_cache(directory: Path) -> None:
    if keras.backend.backend() == "jax":
        config = importlib.import_module("jax").config
        config.update("jax_compilation_cache_dir", str(directory))
        config.update("jax_persistent_cache_min_compile_time_secs", 0)
        config.update("jax_persistent_cache_enable_xla_caches", "none")
        return
    flags = os.environ.get("TF_XLA_FLAGS", "")
    os.environ["TF_XLA_FLAGS"] = f'{flags} --tf_xla_persistent_cache_directory="{directory}"'


class CompileCache:
    """Files named `context.checksum.name`, which several processes can use at the same time.

    Args:
        directory: The directory of the entries.
        context: Describes the host and the compiler. Entries of another context are not used.
        max_bytes: The total size from which the oldest entries of any context are deleted.
    """

    def __init__(self, directory: Path, context: str, max_bytes: int) -> None:
        self.directory = directory
        self.prefix = hashlib.sha256(context.encode()).hexdigest()[:16]
        self.max_bytes = max_bytes
        self._linked_names: set[str] = set()

    def link_entries(self) -> Path:
        """Return a new private directory with the intact entries, and delete the damaged ones."""
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        private_directory = Path(tempfile.mkdtemp(prefix="process-", dir=self.directory))
        for entry in self.directory.glob(f"{self.prefix}.*.*"):
            name = entry.name.split(".", 2)[2]
            with contextlib.suppress(OSError):  # Another process may have evicted it.
                if entry.name == self._make_entry_name(name, entry):
                    (private_directory / name).hardlink_to(entry)
                    self._linked_names.add(name)
                else:
                    entry.unlink()
        return private_directory

    def store_entries(self, private_directory: Path) -> None:
        """Move the new files of `private_directory` to the cache, and enforce `max_bytes`."""
        with contextlib.suppress(OSError):
            for file in private_directory.iterdir():
                if file.name not in self._linked_names:
                    file.replace(self.directory / self._make_entry_name(file.name, file))
            self._evict_entries()
        shutil.rmtree(private_directory, ignore_errors=True)

    def _make_entry_name(self, name: str, file: Path) -> str:
        return f"{self.prefix}.{zlib.crc32(file.read_bytes()):08x}.{name}"

    def _evict_entries(self) -> None:
        statuses = {path: path.stat() for path in self.directory.iterdir()}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
            if not path.is_dir():
                total_bytes += statuses[path].st_size
                if total_bytes > self.max_bytes:
                    path.unlink(missing_ok=True)
            elif statuses[path].st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)

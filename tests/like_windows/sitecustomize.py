"""Take away what Windows lacks. `pytest --like-windows` runs this in the suite and in every process that it starts."""

import os
import sys

for name in ("pread", "pwrite", "preadv", "pwritev", "posix_fadvise", "posix_fallocate", "copy_file_range"):
    vars(os).pop(name, None)
for name in ("fdatasync", "sched_getaffinity", "O_DIRECTORY", "O_NOFOLLOW", "O_TMPFILE", "SEEK_DATA", "SEEK_HOLE"):
    vars(os).pop(name, None)
sys.modules["fcntl"] = None

"""The floor under a merge: on all cores, read each input once and write one input's worth."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

CHUNK = 1 << 20

inputs = [os.open(path, os.O_RDONLY) for path in sys.argv[2:]]
output = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
size, threads = os.fstat(inputs[0]).st_size, os.cpu_count()
os.posix_fallocate(output, 0, size)


def copy(share: int) -> None:
    buffer = bytearray(CHUNK)
    for offset in range(share * CHUNK, size, threads * CHUNK):
        for file in inputs:
            os.preadv(file, [buffer], offset)
        os.pwrite(output, buffer, offset)


with ThreadPoolExecutor(threads) as pool:
    list(pool.map(copy, range(threads)))

"""An ssh ProxyCommand that joins stdio to a unix socket, 25 ms later in each direction: delay.py SOCKET."""

import os
import queue
import socket
import sys
import threading
import time

ONE_WAY = 0.025


def carry(source: int, sink: int) -> None:
    in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def read() -> None:
        while data := os.read(source, 1 << 18):
            in_flight.put((time.monotonic() + ONE_WAY, data))
        in_flight.put((0, b""))

    threading.Thread(target=read, daemon=True).start()
    while (piece := in_flight.get())[1]:
        due, data = piece
        time.sleep(max(0, due - time.monotonic()))
        while data:
            data = data[os.write(sink, data) :]
    os._exit(0)


with socket.socket(socket.AF_UNIX) as far:
    far.connect(sys.argv[1])
    threading.Thread(target=carry, args=(0, far.fileno()), daemon=True).start()
    carry(far.fileno(), 1)

"""The worker command of a local raylet. It asks the fork server to fork a worker, and exits when that worker exits."""

import json
import os
import socket
import sys

ADDRESS_VARIABLE = "HEADSWEEP_FORK_SERVER"

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(os.environ[ADDRESS_VARIABLE]):  # The fork server has been killed.
            os.execv(sys.executable, [sys.executable, "-Pm", "ray._private.workers.setup_worker", *sys.argv[1:]])
        socket.send_fds(server, [b"."], [1, 2])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\n")
        server.recv(1)

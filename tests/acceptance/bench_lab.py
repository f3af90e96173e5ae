"""How soon the lab's kill takes effect, counted from the sending of the request. Prints one JSON object.

Usage: python bench_lab.py
"""

import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import time

from cluster import BINARY, until
from wire import Connection, Error, batch

ROUNDS = 15


def call(lab, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(lab, timeout=60)) as connection:
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, text, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)


def kill(lab, ports, how):
    """Returns the milliseconds until the leader's process is gone, and until another broker acknowledges a write."""
    with Connection(ports[1]) as connection:
        until(lambda: len(connection.metadata("orders")[2][0].isr) == 3)
    time.sleep(1)
    leader = call(lab, "/v1/node?target=leader:orders/0")
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Connection(port)) for node, port in ports.items() if node != leader["id"]]
        # No relay stands before a node's HTTP port, so this connection closes when the process ends.
        watcher = stack.enter_context(socket.create_connection(leader["http_address"].split(":")))
        sender = stack.enter_context(contextlib.closing(http.client.HTTPConnection(lab)))
        fault = f"kill {leader['id']}" if how == "id" else "kill leader:orders/0"
        if how == "on":
            call(lab, "/v1/faults", {"fault": f"on metadata --before {fault}"})
            trigger = stack.enter_context(socket.create_connection(("localhost", ports[leader["id"]])))
        time.sleep(0.1)
        began = time.perf_counter()
        if how == "on":
            trigger.sendall(bytes.fromhex("0000000f 0003 0001 00000000 0001 62 00000000"))
        else:
            sender.request("POST", "/v1/faults", json.dumps({"fault": fault}), {"Content-Type": "application/json"})
        with contextlib.suppress(ConnectionResetError):
            watcher.recv(1)
        gone = time.perf_counter()
        until(lambda: any(p.produce("orders", batch([b"x"]))[0] == Error.NONE for p in peers), pause=0.001)
        written = time.perf_counter()
    until(lambda: call(lab, f"/v1/node?target={leader['id']}")["state"] == "down")
    call(lab, "/v1/faults", {"fault": "start all"})
    subprocess.run(
        [BINARY, "wait", "healthy", "--brokers", "3", "-b", f"localhost:{ports[1]}"], check=True, capture_output=True
    )
    return (gone - began) * 1000, (written - began) * 1000


def measure(ready):
    brokers = [node for node in call(ready["lab"], "/v1/cluster")["nodes"] if node["role"] == "broker"]
    ports = {node["id"]: int(node["address"].split(":")[1]) for node in brokers}
    create = [BINARY, "topic", "create", "orders", "-b", ready["bootstrap_servers"]]
    subprocess.run(create, check=True, capture_output=True)
    figures = {}
    for how in "id", "role", "on":
        gone, written = zip(*(kill(ready["lab"], ports, how) for _ in range(ROUNDS)))
        figures[f"kill_{how}_gone_ms"] = statistics.median(gone)
        figures[f"kill_{how}_gone_max_ms"] = max(gone)
        figures[f"kill_{how}_next_write_ms"] = statistics.median(written)
    return figures


if __name__ == "__main__":
    command = [BINARY, "up", "--port", "0", "--json", "--exit-with-stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as up:
        results = measure(json.loads(up.stdout.readline()))
    print(json.dumps({name: float(f"{value:.3g}") for name, value in results.items()}))

"""Draws the benchmark's figures against Apache Kafka's, as SVG.

Usage: python bench_chart.py FIGURES.json [KAFKA.json] > chart.svg    The default is kafka-3.9.json.
"""

import argparse
import json
import math
import sys
from decimal import Decimal
from html import escape
from pathlib import Path

HIGHER, LOWER = 1, -1
# By section: a figure's name, label, unit, and which way is better.
SECTIONS = {
    "Throughput": [
        ("single_records_per_s", "One record in each request", "records/s", HIGHER),
        ("small_records_per_s", "16 KiB batches", "records/s", HIGHER),
        ("bulk_mib_per_s", "256 KiB batches", "MiB/s", HIGHER),
        ("bulk_cpu_over_floor", "Their CPU, against bare relays", "times", LOWER),
        ("read_cpu_s_per_gib", "CPU to serve reads", "s/GiB", LOWER),
    ],
    "Round trip of a write": [
        ("ack_p50_ms", "Median", "ms", LOWER),
        ("ack_p99_ms", "99th percentile", "ms", LOWER),
    ],
    "Start and failover": [
        ("start_to_first_ack_s", "Start to first write", "s", LOWER),
        ("kill_broker_s", "A leader is killed", "s", LOWER),
        ("kill_controller_s", "It is the controller too", "s", LOWER),
    ],
    "Memory of a node": [
        ("idle_mib", "Idle", "MiB", LOWER),
        ("loaded_mib", "After load", "MiB", LOWER),
    ],
    "With 3,000 partitions": [
        ("many_create_s", "Creating them", "s", LOWER),
        ("many_idle_cores", "Idle CPU", "cores", LOWER),
        ("many_mib", "Memory of a node", "MiB", LOWER),
        ("many_ack_p50_ms", "Round trip on another", "ms", LOWER),
        ("many_kill_s", "A leader is killed", "s", LOWER),
    ],
}
WIDTH, TOP, ROW = 900, 64, 24
PLOT_LEFT, PLOT_RIGHT = 240, 590
OURS_END, KAFKA_END, UNIT_START = 740, 812, 822
# The chart brings its own background, since a page's theme need not be the one that the system reports.
STYLE = """
text { font-family: sans-serif; font-size: 13px; fill: #1f2328 }
.strong { font-weight: bold } .title { font-size: 16px; font-weight: bold } .faint { fill: #59636e }
.paper { fill: #ffffff } .grid { stroke: #d1d9e0 } .kafka { stroke: #59636e }
.better { fill: #54aeff } .worse { fill: #e8a33d }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .faint { fill: #9198a1 }
  .paper { fill: #0d1117 } .grid { stroke: #3d444d } .kafka { stroke: #9198a1 }
  .better { fill: #1f6feb } .worse { fill: #b8700f }
}
"""


def load(path):
    try:
        figures = json.loads(Path(path).read_text())
        figures["bulk_cpu_over_floor"] = figures["bulk_cpu_s_per_gib"] / figures["floor_cpu_s_per_gib"]
        wanted = {name: float(figures[name]) for rows in SECTIONS.values() for name, *_ in rows}
        wanted["floor_mib_per_s"] = float(figures["floor_mib_per_s"])
    except KeyError as missing:
        sys.exit(f"{path} has no figure {missing}: the chart needs all five default parts of the benchmark")
    except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
        sys.exit(f"cannot read figures from {path}: {error}")
    if bad := [name for name, value in wanted.items() if not 0 < value < math.inf]:
        sys.exit(f"{bad[0]} in {path} is not a positive number, so it has no place on a logarithmic scale")
    return wanted


def number(value, digits=3):
    return f"{Decimal(f'{value:.{digits}g}'):,f}"


def text(x, y, words, kind="", anchor="start"):
    return f'<text x="{x:.1f}" y="{y}" class="{kind}" text-anchor="{anchor}">{escape(words)}</text>'


def upright(x, top, bottom, kind):
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" class="{kind}"/>'


def bar(start, end, baseline, kind):
    left, width = min(start, end), abs(end - start)
    return f'<rect x="{left:.1f}" y="{baseline - 11}" width="{width:.1f}" height="13" class="{kind}"/>'


def chart(ours, kafka):
    def gain(name, better, value):
        return (value / kafka[name]) ** better

    rows = [row for rows in SECTIONS.values() for row in rows]
    gains = [gain(name, better, ours[name]) for name, _, _, better in rows]
    low, high = math.log10(min(1, *gains)), math.ceil(math.log10(max(10, *gains)))

    def place(ratio):
        return PLOT_LEFT + (math.log10(ratio) - low) / (high - low) * (PLOT_RIGHT - PLOT_LEFT)

    bottom = TOP + ROW * (len(rows) + len(SECTIONS)) - 10
    height = bottom + 60
    floors = [number(figures["floor_mib_per_s"]) for figures in (ours, kafka)]
    machines = f"The runs are separate. Bare relays moved {floors[0]} MiB/s in Highwater's, and {floors[1]} in Kafka's."
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" rx="6" class="paper"/>',
        text(16, 28, "How many times better than Apache Kafka 3.9 (logarithmic scale)", "title"),
        text(OURS_END, TOP, "Highwater", "strong", "end") + text(KAFKA_END, TOP, "Kafka", "strong", "end"),
        text(16, bottom + 44, machines, "faint"),
    ]
    for power in range(math.ceil(low), high + 1):
        shapes.append(upright(place(10**power), TOP - 16, bottom, "grid" if power else "kafka"))
        shapes.append(
            text(place(10**power), bottom + 18, f"{number(10**power)}×" if power else "Kafka", "faint", "middle")
        )
    y = TOP
    for section, rows in SECTIONS.items():
        shapes.append(text(16, y, section, "strong"))
        for name, label, unit, better in rows:
            y += ROW
            achieved = gain(name, better, ours[name])
            shapes += [
                text(26, y, label),
                bar(place(1), place(achieved), y, "better" if achieved >= 1 else "worse"),
                text(place(max(achieved, 1)) + 6, y, f"{number(achieved, 2)}×", "strong"),
                text(OURS_END, y, number(ours[name]), anchor="end"),
                text(KAFKA_END, y, number(kafka[name]), anchor="end"),
                text(UNIT_START, y, unit, "faint"),
            ]
        y += ROW
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    title = "<title>Highwater against Apache Kafka 3.9, on a logarithmic scale</title>"
    return "\n".join([head, title, f"<style>{STYLE}</style>", *shapes, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", help="the output of bench.py or bench_repeat.py")
    parser.add_argument("kafka", nargs="?", default=Path(__file__).with_name("kafka-3.9.json"))
    arguments = parser.parse_args()
    print(chart(load(arguments.figures), load(arguments.kafka)))

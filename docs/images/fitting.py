"""Draws fitting.png beside this file, from the table of figures in fitting.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).resolve()
page = (HERE.parent.parent / "fitting.md").read_text("utf-8")
rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if re.match(r"\| \d+ \|", line)]
names = [f"{row[0]}. {row[1].replace('`', '')}" for row in rows]
peaks = [float(row[2].partition(",")[0]) for row in rows]
times = [float(row[-1].replace(",", "")) for row in rows]

figure, (left, right) = plt.subplots(1, 2, sharey=True, figsize=(10, 4.2), layout="constrained")
left.bar_label(left.barh(names, peaks, color="#3b6ea5"), fmt="%.1f", padding=3)
left.set(xscale="log", xlim=(1, 2 * max(peaks)), xlabel="Peak on one H100, GB (log scale)")
left.xaxis.set_major_formatter("{x:g}")
right.bar_label(right.barh(names, times, color="#c9803a"), fmt="{:,.0f}", padding=3)
right.set(xlim=(0, 1.15 * max(times)), xlabel="Modelled step, ms")
left.invert_yaxis()
for axes in (left, right):
    axes.spines[["top", "right"]].set_visible(False)
figure.suptitle("Llama 1.1B on 8 H100s. Each row adds a setting to those above it", fontsize=11)
figure.savefig(HERE.with_suffix(".png"), dpi=110)

"""Small curves whose gaps are known, and tables of them. A is the worked example of docs/experiment.md."""

from pathlib import Path

A = [10, 70, 90, 84, 81, 87, 88.5, 89.1, 89.5]
B = [9, 9, 9, 30, 50, 60, 70, 80, 90.5]
C = [5, 5, 5, 5, 5, 5, 40, 70, 93]
MEAN = [(a + b) / 2 for a, b in zip(A, B, strict=True)]
ERROR_A, ERROR_B = ([100 - value for value in values] for values in (A, B))
LOSS_A, LOSS_B = [2.3, 0.9, 0.3, 0.6, 1.1, 0.5, 0.4, 0.4, 0.4], [2.4, 2.4, 2.4, 1.5, 1, 0.7, 0.5, 0.4, 0.3]


def write(columns, path="c.csv", step="step", steps=range(9), separator=","):
    rows = [[step, *columns], *zip(steps, *columns.values(), strict=True)]
    Path(path).write_text("".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows))
    return path

"""report.html: one file, with no script, that loads nothing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlpkit.engine.files import replacing
from nlpkit.engine.models.run_folder import LOG, REPORT

_MOST_POINTS = 200
_LEFT, _TOP, _WIDTH, _HEIGHT = 58, 10, 400, 160

Points = Sequence[tuple[float, float]]


def _curves(folder: Path) -> tuple[Points, dict[str, Points]]:
    losses, scores = [], dict[str, Any]()
    with (folder / LOG).open(encoding="utf-8") as log:
        for record in map(json.loads, log):
            if "loss" in record:
                losses.append((record["step"], record["loss"]))
            for name, value in record.get("metrics", {}).items():
                scores.setdefault(name, []).append((record["step"], value))
    windows = np.array_split(np.array(losses), min(len(losses), _MOST_POINTS)) if losses else []
    return [(window[-1, 0], window[:, 1].mean()) for window in windows], scores


def _chart(title: str, lines: Mapping[str, Points]) -> list[dict[str, Any]]:
    """One chart, with its lines in pixels, or no chart if no line has two points."""
    points = np.array([point for line in lines.values() for point in line]).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if not len(points) or max(map(len, lines.values())) < 2:
        return []
    last, low, high = points[:, 0].max(), min(0, points[:, 1].min()), points[:, 1].max()
    scale = _HEIGHT / ((high - low) or 1)
    placed = {
        name: [
            (round(_LEFT + _WIDTH * x / last), round(_TOP + (high - y) * scale))
            for x, y in line
            if np.isfinite(y)
        ]
        for name, line in lines.items()
    }
    return [{"title": title, "lines": placed, "last_step": int(last), "low": low, "high": high}]


def write_run(
    folder: Path, description: dict[str, Any], summary: dict[str, Any], mistakes: dict[str, Any]
) -> None:
    losses, scores = _curves(folder)
    dev_losses = {name: scores.pop(name) for name in list(scores) if name.endswith("loss")}
    # An error in the data's own units would flatten the other lines.
    large = [name for name, own in scores.items() if any(abs(value) > 1.001 for _, value in own)]
    unbounded = {name: scores.pop(name) for name in large}
    baseline = summary["baseline_name"]
    columns = {"dev": summary["metrics"], baseline: summary["baseline"]}
    columns["test"] = summary.get("test", {}).get("metrics")
    columns = {name: values for name, values in columns.items() if values}
    _write(
        folder,
        title=f"{description['task']} run" + " on synthetic data" * summary["synthetic"],
        summary=_run_summary(summary),
        header=["metric", *columns],
        rows=[
            [name, *(f"{own[name]:.4f}" if name in own else "" for own in columns.values())]
            for name in summary["metrics"]
        ],
        charts=[
            *_chart("Training loss", {"loss": losses}),
            *_chart("Held-out loss", dev_losses),
            *_chart("Dev scores", scores),
            *_chart(f"Dev {', '.join(unbounded)}", unbounded),
        ],
        mistakes=mistakes,
        rows_name="dev rows",
        settings=description["settings"],
    )


def _run_summary(summary: dict[str, Any]) -> str:
    told = (
        f"The best checkpoint is step {summary['best_step']} of {summary['steps']}, "
        f"scored on {summary['rows']} dev rows."
    )
    if summary["rows_cut"]:
        told += f" {summary['rows_cut']} of them were read only in part."
    if summary["baseline"]:
        told += f" The baseline, “{summary['baseline_name']}”, is scored on the same rows."
    return told


def comparison_table(results: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Each row is named by the settings that differ between the combinations."""
    keys = ("backbone", "tokenizer", "decoder", "seed")
    varied = [key for key in keys if len({result[key] for result in results}) > 1] or ["backbone"]
    names = list(dict.fromkeys(name for result in results for name in result["metrics"]))

    def score(result: dict[str, Any], name: str) -> str:
        shown = f"{result['metrics'][name]:.3f}" if name in result["metrics"] else ""
        ends = result["intervals"].get(name)
        return f"{shown} ({ends[0]:.3f}–{ends[1]:.3f})" if ends else shown

    rows = [
        [
            *(str(result[key]) for key in varied),
            *(score(result, name) for name in names),
            f"{result['training_tokens_per_second']:,.0f}",
            f"{result['inputs_per_second']:,.1f}",
            f"{result['megabytes']:,.1f}",
        ]
        for result in results
    ]
    return [*varied, *names, "training tokens/s", "inputs/s", "MB"], rows


def write_comparison(
    folder: Path,
    settings: dict[str, Any],
    results: Sequence[dict[str, Any]],
    mistakes: Sequence[dict[str, Any]],
) -> None:
    header, rows = comparison_table(results)
    curves = {Path(r["path"]).name: _curves(Path(r["path"])) for r in results}
    first = next(iter(results[0]["metrics"]))
    best = max(range(len(results)), key=lambda n: results[n]["merit"])
    _write(
        folder,
        title=f"{settings['task']} comparison",
        summary=f"Scores on {results[0]['rows']} held-out rows, with 95% bootstrap intervals.",
        header=header,
        rows=rows,
        charts=[
            *_chart("Training loss", {name: own[0] for name, own in curves.items()}),
            *_chart(f"Dev {first}", {name: own[1].get(first, []) for name, own in curves.items()}),
        ],
        mistakes=mistakes[best],
        whose=f" of the best combination (row {best + 1})" * (len(results) > 1),
        rows_name="held-out rows",
        settings={key: value for key, value in settings.items() if not key.endswith(" data")},
    )


def _write(folder: Path, **values: Any) -> None:
    import jinja2  # only a finished run needs it

    loader = jinja2.PackageLoader("nlpkit", "engine/evaluation")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html.jinja")
    with replacing(folder / REPORT) as partial:
        partial.write_text(template.render(**values), "utf-8")

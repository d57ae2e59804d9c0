"""Generate the tables of the README and the manual from the files in docs/results."""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from experiments.common import ROOT, select_newest_rows
from mine_ib.saving import atomic_io

RESULTS = ROOT / "docs/results"

OPTIONAL_TABLES = ("gan_toys", "reconstruction", "record", "speed_large_networks", "stacked_mnist")
"""The tables that `make gpu` records. Their results file, of the same name, may be absent."""

NO_RESULTS = "No results are recorded for this table."

TABLE_PATTERN = re.compile(rf"<!-- table (\w+) -->\n(?:\n(?:\|.*\n)+|\n{NO_RESULTS}\n)?")

DISPLAY_NAMES = {
    "ours": "mine_ib",
    "ours_error": "mine_ib_error",
    "ours_seconds": "mine_ib_seconds",
    "found": "rejections",
    "links": "dependence",
    "units": "latent_dim",
    "peer": "infomeasure",
    "holds": "valid, %",
    "hide": "attribute",
    "class_kept": "accuracy",
    "the same, weakly linked": "the same, weakly dependent",
    "five normal columns a side": "five normal columns per variable",
    "copied rows": "duplicate rows",
    "rows copied ten times": "rows duplicated ten times",
    "32 units": "32 dimensions",
}
"""The labels that the tables show for these keys and values of the results files."""


def load_rows(name: str) -> pd.DataFrame:
    """Return the newest row of each setting in the results file `name`."""
    records = atomic_io.read_json(RESULTS / f"{name}.json")["rows"]
    return pd.DataFrame(select_newest_rows(records))


def load_nested_rows(name: str, field: str, *parent_fields: str) -> pd.DataFrame:
    """Return one row for each item of the list `field`, with the `parent_fields` of its record."""
    return pd.json_normalize(load_rows(name).to_dict("records"), field, list(parent_fields))


def load_columns(name: str, columns: list[str]) -> pd.DataFrame:
    return load_rows(name).reindex(columns=columns)


def format_cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return DISPLAY_NAMES.get(str(value), str(value))


def format_markdown(frame: pd.DataFrame) -> str:
    lines = [list(frame), ["---"] * frame.shape[1], *frame.to_numpy(object)]
    return "\n".join("| " + " | ".join(map(format_cell, line)) + " |" for line in lines)


def format_mean_and_stddev(values: pd.Series, digits: int = 3) -> str:
    if values.isna().all():
        return ""
    stddev = f" ± {values.std():.{digits}f}" if len(values) > 1 else ""
    return f"{values.mean():.{digits}f}{stddev}"


def format_range(values: pd.Series, digits: int) -> str:
    return f"{values.min():.{digits}f} to {values.max():.{digits}f}"


def format_list(values: pd.Series, template: str) -> str:
    return ", ".join(map(template.format, values))


def aggregate_seeds(frame: pd.DataFrame, by: list[str], **digits: int) -> pd.DataFrame:
    """Return the mean and standard deviation of each column in `digits`, to that many decimals."""
    grouped = frame.groupby(by, sort=False)
    columns = {
        name: grouped[name].agg(format_mean_and_stddev, count) for name, count in digits.items()
    }
    return pd.DataFrame({"seeds": grouped.size(), **columns}).reset_index()


def summarize_results(name: str, by: list[str], **digits: int) -> pd.DataFrame:
    return aggregate_seeds(load_rows(name), by, **digits)


def build_compression_table() -> pd.DataFrame:
    grouped = load_rows("compression").groupby(["variant", "beta"], sort=False)
    means = grouped[["logged", "rate_lower", "rate_upper", "error"]].mean().round(2)
    table = pd.concat(
        [grouped.size().rename("seeds"), grouped.objective.agg(format_mean_and_stddev), means],
        axis=1,
    )
    return table.reset_index().rename(
        columns={"beta": "β", "logged": "logged mi", "error": "error, %"}
    )


def build_codec_rate_table() -> pd.DataFrame:
    frame = load_rows("codec_rate")
    frame["σ"] = frame.stddev.astype(object).where(frame.stddev.notna(), "learned")
    bits = dict.fromkeys(("rate_upper_bits", "stream_bits", "message_bits"), 1)
    frame = frame.rename(columns={"beta": "β"})
    return aggregate_seeds(frame, ["σ", "β"], **bits, sampled_accuracy=2, codec_accuracy=2)


def _interpolate_bits(points: pd.DataFrame) -> pd.Series:
    """The test bits at three test accuracies, between the points on the validation set's front."""
    points = points.sort_values("validation_bits")
    points = points[points.validation_accuracy == points.validation_accuracy.cummax()]
    curve = points.test_accuracy.cummax(), np.log(points.test_bits)
    bits = {f"bits at {a}%": np.exp(np.interp(a, *curve, right=np.nan)) for a in (86, 87, 88)}
    return pd.Series({**bits, "multiplications": points.multiplications.max()})


def build_codec_fashion_table() -> pd.DataFrame:
    frame = load_rows("codec_fashion")
    settings = ["method", "variant", "learning_rate"]
    frame = frame[frame.groupby(settings).seed.transform("size") > 1]  # Omits the search.
    outputs = [
        {**point, "seed": row.seed, "method": "codec with output_function"}
        for row in frame.query("method == 'codec'").itertuples()
        for point in row.output_points
    ]
    points = pd.concat([frame.query("method != 'label'"), pd.DataFrame(outputs)])
    curves = points.groupby(["method", "seed"], sort=False).apply(_interpolate_bits)
    digits = dict.fromkeys(curves, 1) | {"multiplications": 0}
    table = aggregate_seeds(curves.reset_index(), ["method"], **digits)
    labels = frame.query("method == 'label'")
    bits = f"{labels.test_bits.mean():.1f}"
    table.loc[len(table)] = [
        f"label, at {format_mean_and_stddev(labels.test_accuracy, 1)}%",
        len(labels),
        *(bits if labels.test_accuracy.mean() >= a else "" for a in (86, 87, 88)),
        f"{labels.multiplications.max():.0f}",
    ]
    return table


def build_codec_label_free_table() -> pd.DataFrame:
    frame = load_rows("codec_label_free")
    by = ["target_rate", "code", "max_bytes", "component_count"]
    frame[by] = frame[by].astype(object).fillna("")
    return aggregate_seeds(frame, by, stream_bits=1, message_bits=1, accuracy=2)


def build_codec_sentences_table() -> pd.DataFrame:
    frame = load_rows("codec_sentences").sort_values(["size", "method", "is_weighted"])
    frame["input"] = frame.is_weighted.map({True: "weighted", False: "raw"})
    frame["table_megabytes"] = frame.table_bytes / 1e6
    by = ["size", "method", "input"]
    return aggregate_seeds(frame, by, bytes=1, recall=1, table_megabytes=1).drop(columns="size")


def build_target_rate_table() -> pd.DataFrame:
    return load_rows("target_rate")[
        ["variant", "target_rate", "rate_lower", "rate_upper", "error"]
    ].round(2)


def build_sweep_speed_table() -> pd.DataFrame:
    keys = ["problem", "device"]
    frame = load_rows("sweep_speed").set_index(keys)
    points = load_nested_rows("sweep_speed", "points", *keys)
    points["excess"] = points.objective - points.separate_objective
    expected = points.get("exact_rate", points.separate_rate).fillna(points.separate_rate)
    points["is_near"] = (points.rate - expected).abs() <= (0.1 * expected).clip(lower=0.15)
    grouped = points.groupby(keys)
    columns = {
        "sweep, s": frame.sweep_seconds.round(),
        "loop, s": frame.separate_seconds.round(),
        "times faster": (frame.separate_seconds / frame.sweep_seconds).round(1),
        "maximum excess": grouped.excess.max().round(4),
        "rates near": grouped.is_near.agg(lambda flags: f"{flags.sum()} of {len(flags)}"),
    }
    return pd.DataFrame(columns).reset_index()


def build_first_fit_table() -> pd.DataFrame:
    rows = load_rows("speed_first").to_dict("records")
    names = {"ours": "mine_ib", "plain": "plain Keras", "command": "`mine-ib train`"}
    lines = [
        (row["backend"], label, round(row[f"{name}, empty"], 1), round(row[f"{name}, warm"], 1))
        for row in rows
        for name, label in names.items()
    ]
    return pd.DataFrame(lines, columns=["backend", "program", "empty cache, s", "warm cache, s"])


def build_tabular_table() -> pd.DataFrame:
    frame = load_rows("tables")
    scores = aggregate_seeds(frame, ["table"], ours=2).drop(columns="seeds")
    means = frame.groupby("table", sort=False).mean(numeric_only=True)
    baselines = means[["boosting", "linear", "sampled", "rate_upper"]].round(2)
    times = means[["seconds", "boosting_seconds"]].round(1).set_axis(["s", "boosting, s"], axis=1)
    return scores.join(baselines, on="table").join(times, on="table")


def build_table_speed_table() -> pd.DataFrame:
    columns = ["interface", "table", "rows", "seconds", "predict_seconds", "boosting_seconds"]
    frame = load_columns("table_speed", columns)
    return frame.assign(**{"× boosting": frame.seconds / frame.boosting_seconds}).round(2)


def build_hiding_adult_table() -> pd.DataFrame:
    frame = load_rows("hiding_adult")
    frame["best attacker"] = frame[["boosting", "network", "neighbours"]].max(axis=1)
    digits = {"accuracy": 2, "gap": 3, "gap_upper": 3, "best attacker": 1}
    return aggregate_seeds(frame, ["method", "hide", "is_input"], **digits)


def build_beyond_normal_table() -> pd.DataFrame:
    frame = load_rows("beyond_normal").query("rows == 10_000")
    error = (frame.nats - frame.truth).abs()
    frame = frame.assign(error=error, close=100.0 * (error <= (0.1 * frame.truth).clip(lower=0.03)))
    grouped = frame.groupby("estimator")
    columns = {
        "tasks": grouped.task.nunique(),
        "seeds": grouped.seed.nunique(),
        "mean absolute error": grouped.error.mean().round(3),
        "close, %": grouped.close.mean().round(1),
        "mean s": grouped.seconds.mean().round(2),
    }
    return pd.DataFrame(columns).sort_values("mean absolute error").reset_index()


def build_coverage_table() -> pd.DataFrame:
    files = {"Beyond Normal": "beyond_normal", "held out": "held_out"}
    suites = {name: load_rows(file) for name, file in files.items()}
    frame = pd.concat(suites, names=["tasks"]).reset_index().query("estimator == 'default'")
    high = frame.high.fillna(math.inf)
    frame = frame.assign(
        error=(frame.nats - frame.truth).abs(),
        covers=100.0 * frame.truth.between(frame.low, high),
        width=high - frame.low,
        is_unbounded=frame.high.isna(),
    )
    grouped = frame.groupby(["tasks", "rows"])
    by_seed = frame.groupby(["tasks", "rows", "seed"]).error.mean().groupby(["tasks", "rows"])
    columns = {
        "runs": grouped.size(),
        "mean absolute error": by_seed.agg(format_mean_and_stddev),
        "covered, %": grouped.covers.mean().round(1),
        "median width": grouped.width.median().round(3),
        "no upper end": grouped.is_unbounded.sum(),
    }
    return pd.DataFrame(columns).reset_index()


def build_binary_pairs_table() -> pd.DataFrame:
    frame = load_rows("binary_pairs")
    errors = frame[["estimate", "labels"]].sub(frame.bits, axis=0).abs()
    by_seed = errors.groupby(frame.seed).mean()
    names = {"estimate": "`estimate_mi` on the images", "labels": "counting the true labels"}
    rows = [
        (name, len(by_seed), format_mean_and_stddev(by_seed[key])) for key, name in names.items()
    ]
    return pd.DataFrame(rows, columns=["method", "seeds", "mean absolute error, bits"])


def build_content_style_table() -> pd.DataFrame:
    """Each method at its selected weight, which is the only one with several seeds."""
    rows = load_rows("content_style")
    rows = rows[rows.groupby(["method", "weight"]).seed.transform("size") > 1]
    digits = {"style_accuracy": 1, "content_accuracy": 1, "squared_error": 1}
    return aggregate_seeds(rows, ["method", "weight"], **digits, shuffled_style_error=1)


def build_state_recovery_table() -> pd.DataFrame:
    rows = load_rows("multi_view").query("part == 'states'")
    return aggregate_seeds(rows, ["beta"], accuracy=1, rate_upper=2)


def build_levels_table() -> pd.DataFrame:
    frame = load_rows("levels").round({"median_p": 3, "mean_nats": 3})
    frame["truth"] = frame.independent.map({True: "independent", False: "dependent"})
    frame = frame.sort_values("truth", ascending=False, kind="stable")
    return frame[["case", "truth", "seeds", "found", "median_p", "mean_nats"]]


def build_adult_pairs_table() -> pd.DataFrame:
    frame = load_rows("adult_pairs")
    gaps = (frame.nats - frame.miller_madow)[frame.categorical].abs()
    summary = {
        "pairs": len(frame),
        "above an entropy": frame.above_entropy.sum(),
        "pairs of categories": len(gaps),
        "their maximum difference from the count estimate": round(gaps.max(), 4),
    }
    return pd.DataFrame([summary], dtype=object)


def build_high_information_table() -> pd.DataFrame:
    frame = load_rows("high_information")
    table = frame.pivot_table("nats", "task", "estimator", sort=False).round(2)
    default = frame.query("estimator == 'default'").set_index("task")
    table["default's interval"] = default.apply(
        lambda row: f"{row.low:.2f} to {row.high:.2f}", axis=1
    )
    return table.reset_index()


def pivot_by_platform(frame: pd.DataFrame, by: list[str], columns: list[str]) -> pd.DataFrame:
    """Return one row per value of `by`, with `columns` repeated for each backend and device."""
    device = frame.device.str.extract(r"(H\d+|cpu|gpu)")[0].str.upper()
    platforms = frame.backend.str.split().str[0] + " " + device
    frame = frame.round(2).assign(platform=platforms)
    table = frame.pivot_table(columns, by, "platform", aggfunc="first", sort=False)
    keys = [(name, platform) for platform in platforms.unique() for name in columns]
    keys = [key for key in keys if key in table]
    labels = [f"{platform}: {name}" for name, platform in keys]
    return table[keys].set_axis(labels, axis=1).reset_index()


def build_speed_fit_table() -> pd.DataFrame:
    frame = load_rows("speed_fit").rename(columns={"ours": "s", "ours, first": "first, s"})
    frame["version"] = frame.mine_ib.str.removesuffix(".dev0")
    frame["× plain"] = frame.s / frame.plain
    frame["PyTorch / mine_ib"] = frame.pytorch / frame.s
    frame["× arrays"] = frame.s / frame.arrays
    settings = ["source", "width", "units", "batch_size", "dropout", "version"]
    columns = ["s", "first, s", "× plain", "× arrays", "PyTorch / mine_ib"]
    medians = frame.groupby([*settings, "backend", "device"], sort=False)[columns].median()
    return pivot_by_platform(medians.reset_index(), settings, columns)


def build_speed_rows_table() -> pd.DataFrame:
    frame = load_nested_rows("speed_rows", "sizes", "interface")
    small, large = (rows.set_index("interface") for _, rows in frame.groupby("rows"))
    columns = {
        f"{small.rows.iloc[0]:,} rows, s": small.ours.round(2),
        f"{large.rows.iloc[0]:,} rows, s": large.ours.round(2),
        "growth": (large.ours / small.ours).round(1),
        "× plain": (large.ours / large.plain).round(2),
    }
    return pd.DataFrame(columns).reset_index()


def build_large_networks_table() -> pd.DataFrame:
    frame = load_rows("speed_large_networks").set_index(["network", "device"])
    bottleneck = frame[frame.variant == "bottleneck"]
    baseline = frame[frame.variant == "plain"]
    columns = {
        "epoch, s": bottleneck.epoch_seconds,
        "plain epoch, s": baseline.epoch_seconds,
        "× plain": bottleneck.epoch_seconds / baseline.epoch_seconds,
        "plain inference, s": baseline.inference_seconds,
        "first call, s": bottleneck.first_seconds.round(1),
        "plain first call, s": baseline.first_seconds.round(1),
        "first call, × plain": bottleneck.first_seconds / baseline.first_seconds,
    }
    return pd.DataFrame(columns).round(2).reset_index()


def build_stacked_mnist_table() -> pd.DataFrame:
    grouped = load_rows("stacked_mnist").groupby(
        ["representation", "source", "beta"], sort=False, dropna=False
    )
    formats = {"modes": "{:d}", "kl": "{:.3f}", "confidence": "{:.3f}"}
    columns = {
        f"{name} by seed": grouped[name].agg(format_list, template)
        for name, template in formats.items()
    }
    return pd.DataFrame(columns).reset_index()


def build_benefits_table() -> pd.DataFrame:
    frame = load_nested_rows("benefits", "points", "setting", "penalty")
    frame["penalty"] = frame.penalty.where(frame.beta > 0, "none")
    means = frame.groupby(["setting", "penalty", "beta"], sort=False).validation_error.mean()
    selected = means.groupby(["setting", "penalty"], sort=False).idxmin()
    frame = frame.set_index(["setting", "penalty", "beta"]).sort_index().loc[list(selected)]
    digits = {"error": 2, "calibration": 1, "noisy_error": 1, "rate_upper": 1}
    return aggregate_seeds(frame.reset_index(), ["setting", "penalty", "beta"], **digits)


def build_error_table(name: str, by: str) -> pd.DataFrame:
    frame = load_rows(name)
    frame["error"] = (frame.nats - frame.truth).abs()
    return frame.pivot_table("error", by, "estimator", sort=False).round(3).reset_index()


def build_gan_toys_table() -> pd.DataFrame:
    grouped = load_rows("gan_toys").groupby(["shape", "beta"], sort=False)
    return pd.DataFrame(
        {
            "modes by seed": grouped.modes.agg(format_list, "{:d}"),
            "of": grouped.of.first(),
            "within 3σ, % by seed": grouped.close.agg(format_list, "{:.0f}"),
        }
    ).reset_index()


def build_headline_table() -> pd.DataFrame:
    """Return the README's summary of the compression, speed, tabular, fairness and MI results."""
    objective = load_rows("compression").query("beta == 0.1").groupby("variant").objective.mean()
    timings = build_speed_fit_table()
    overheads = timings.filter(like="× plain").stack()
    pytorch_ratios = timings.filter(like="PyTorch /").stack()
    adult = load_rows("tables").query("table == 'adult'")
    fairness = load_rows("hiding_adult").query("hide == 'sex' and is_input")
    fair_model = fairness.query("method == 'max_gap=0.05'")
    fair_tree = fairness.query("method == 'fair tree, γ = 0.95'")
    errors = build_beyond_normal_table().set_index("estimator")["mean absolute error"]
    coverage = build_coverage_table()
    few_rows = coverage.query("tasks == 'Beyond Normal'").set_index("rows")["mean absolute error"]
    probes = load_rows("label_free").query("images == 'mnist'").groupby("variant").labels_10.mean()
    lines = [
        (
            "MNIST at β = 0.1: test cross-entropy + β × an upper bound on the rate",
            f"**{objective['default']:.3f}** nats",
            f"VIB {objective['vib']:.3f}; the minimum is {0.1 * math.log(10):.3f}",
        ),
        (
            "MNIST without labels: test accuracy of a linear probe on 10 labels, for one seed",
            f"**{probes['bottleneck']:.1f}%**",
            f"the same model without a bottleneck {probes['control']:.1f}%",
        ),
        (
            "Time of an epoch relative to the same network and loop without a bottleneck, over all "
            f"{len(timings)} timed configurations of dense networks",
            f"**{format_range(overheads, 1)}×**",
            f"eager PyTorch MINE takes {format_range(pytorch_ratios, 0)}× mine_ib's time",
        ),
        (
            "Test accuracy on Adult, with defaults",
            f"**{adult.ours.mean():.1f}%**",
            f"gradient boosting {adult.boosting.mean():.1f}%",
        ),
        (
            "The same with sex as the sensitive attribute",
            f"**{fair_model.accuracy.mean():.1f}%** at a certified gap of "
            f"{fair_model.gap_upper.mean():.3f}",
            f"a fair tree {fair_tree.accuracy.mean():.1f}% at {fair_tree.gap_upper.mean():.3f}",
        ),
        (
            "Mean absolute error of MI on the Beyond Normal benchmark, 10,000 rows",
            f"**{errors['default']:.3f}** nats",
            f"torch-mist's default {errors['torch-mist default']:.3f}",
        ),
        ("The same with 200 rows", f"{few_rows[200]} nats", ""),
        (
            "Coverage of the 95% intervals of MI, over all task suites and row counts",
            f"**{format_range(coverage['covered, %'], 0)}%**",
            "",
        ),
    ]
    return pd.DataFrame(lines, columns=["Measurement", "mine_ib", "Comparison"])


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": build_headline_table,
    "compression": build_compression_table,
    "target_rate": build_target_rate_table,
    "benefits": build_benefits_table,
    "gan_toys": build_gan_toys_table,
    "beyond_normal": build_beyond_normal_table,
    "coverage": build_coverage_table,
    "binary_pairs": build_binary_pairs_table,
    "content_style": build_content_style_table,
    "state_recovery": build_state_recovery_table,
    "label_free": partial(
        summarize_results,
        "label_free",
        ["images", "width", "pairs", "variant"],
        labels_10=1,
        labels_50=1,
        labels_3000=1,
        rate_upper=1,
    ),
    "token_rates": partial(
        summarize_results,
        "token_rates",
        ["task", "setting"],
        accuracy=1,
        sampled_accuracy=1,
        rate_sum_bound=1,
        keywords_first=1,
        top_3_accuracy=1,
        random_3_accuracy=1,
    ),
    "codec_rate": build_codec_rate_table,
    "codec_fashion": build_codec_fashion_table,
    "codec_label_free": build_codec_label_free_table,
    "codec_sentences": build_codec_sentences_table,
    "levels": build_levels_table,
    "adult_pairs": build_adult_pairs_table,
    "high_information": build_high_information_table,
    "hiding_adult": build_hiding_adult_table,
    "sweep_speed": build_sweep_speed_table,
    "speed_fit": build_speed_fit_table,
    "speed_rows": build_speed_rows_table,
    "stacked_mnist": build_stacked_mnist_table,
    "tables": build_tabular_table,
    "table_speed": build_table_speed_table,
    "speed_large_networks": build_large_networks_table,
    "gaussians": partial(build_error_table, "gaussians", "dimensions"),
    "equitability": partial(build_error_table, "equitability", "function"),
    "low_rate": partial(
        summarize_results, "low_rate", ["beta", "epochs"], accuracy=2, rate_lower=3, rate_upper=3
    ),
    "hiding_colour": partial(
        summarize_results, "hiding_colour", ["method"], accuracy=1, mi_upper=3
    ),
    "hiding_misses": partial(
        summarize_results,
        "hiding_misses",
        ["interface", "row_count", "max_gap"],
        accuracy=1,
        miss_probability=1,
        needs_erasure=1,
        mean_erasure=1,
    ),
    "pixels": partial(
        summarize_results, "features_pixels", ["images", "method", "rows"], accuracy=2, seconds=1
    ),
    "ranking": partial(
        summarize_results,
        "analysis_ranking",
        ["links"],
        **{f"{name}_error": 4 for name in ("ours", "sklearn", "oracle")},
        **{f"{name}_seconds": 1 for name in ("ours", "sklearn")},
    ),
    "transfer": partial(
        summarize_results, "analysis_transfer", ["system"], truth=3, nats=3, peer=3
    ),
    "reconstruction": partial(
        summarize_results,
        "reconstruction",
        ["variant"],
        class_kept=2,
        squared_error=4,
        sample_confidence=2,
    ),
    "paper_table": partial(
        summarize_results, "paper_table", ["variant", "epochs"], error=2, rate_lower=2, rate_upper=1
    ),
    "record": partial(
        summarize_results, "record", ["beta", "epochs"], error=2, rate_lower=2, rate_upper=1
    ),
    "moving_average": partial(
        summarize_results, "moving_average", ["batch_size", "average"], gradient_bias=1, nats=3
    ),
    "exact": partial(
        load_columns,
        "exact",
        [
            "values",
            "labels",
            "deterministic",
            "seconds",
            "embo_seconds",
            "best_gain",
            "largest_rate_gap",
        ],
    ),
    "hiding_level": partial(
        load_columns, "hiding_level", ["case", "repeats", "holds", "truth", "median_upper"]
    ),
    "sleeper": partial(
        load_columns, "analysis_sleeper", ["steps", "source", "nats", "high", "p_value", "peer"]
    ),
    "digit_pairs": partial(
        load_columns, "digit_pairs", ["seed", "pairs", "nats", "stderr", "truth", "run_seconds"]
    ),
    "codec_speed": lambda: (
        load_rows("codec_speed").filter(regex="compress|^bits|^mega").astype(int)
    ),
    "speed_first": build_first_fit_table,
    "sweep_memory": partial(
        load_columns, "sweep_memory", [f"{count} points, MB" for count in (16, 80, 160)]
    ),
    "speed_start": partial(load_columns, "speed_start", ["backend", "device", "help", "import"]),
}


def render_table(match: re.Match[str]) -> str:
    """Return the marker line of a `TABLE_PATTERN` match, followed by its current table."""
    name = match[1]
    if name in OPTIONAL_TABLES and not (RESULTS / f"{name}.json").exists():
        table = NO_RESULTS
    else:
        table = format_markdown(TABLES[name]())
    return f"<!-- table {name} -->\n\n{table}\n"


def main() -> None:
    """Replace the table under each `<!-- table NAME -->` line of the Markdown pages."""
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        text = page.read_text("utf-8")
        if TABLE_PATTERN.search(text):
            page.write_text(TABLE_PATTERN.sub(render_table, text), "utf-8")


if __name__ == "__main__":
    main()

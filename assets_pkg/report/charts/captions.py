"""The caption of each kind of chart, as plain text."""

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts.gram import MAX_LEGEND_TARGETS
from catalog.rows.comparisons import ComparisonRow

MATRIX_DESCRIPTIONS = {
    "centred": "the cosines between adapters, after the mean adapter is subtracted",
    "uncentred": "the cosines between adapters",
}
NULL_DESCRIPTION = (
    "Noise is the 95th percentile for random data of N observations, processed the same way. The leading eigenvalues "
    "above it are retained. The extracted count is the number of factors that was asked for."
)
RETENTION_RULES = {"kaiser_k": "Kaiser's rule (eigenvalues above 1)", "map_k": "Velicer's minimum average partial"}
# `{subject}` is the figure's subject, and `{matrix}` the description of a subject that is a matrix.
CAPTIONS = {
    "scree": "The share of the variance between adapters that each principal component explains.",
    "scatter": "Each point is an adapter. Principal components are the directions in which the adapters differ most.",
    "reduced": (
        "The eigenvalues of {matrix}, with the diagonal reduced to communality estimates: the share of each adapter "
        f"that the others predict. {NULL_DESCRIPTION}"
    ),
    "parallel": f"The eigenvalues of {{matrix}}, with ones on the diagonal. {NULL_DESCRIPTION}",
    "heatmap": "A heatmap of {matrix}. Similar adapters are adjacent, so a group appears as a red block.",
    "variance": "The share of the variance between adapters in each module type (rows) and layer (columns).",
    "mean": "How closely the adapters point along their mean.",
    "loadings": (
        "How strongly each adapter expresses each numbered factor. The adapters are sorted by their strongest factor."
    ),
    "congruence": (
        "The congruence, or cosine, between the loadings of each factor and each label. The best match is blue."
    ),
    "split": (
        "How the factors of the smaller {subject} solution (rows) split into those of the larger (columns): the "
        "congruence, or cosine, between their loadings."
    ),
}


def format_caption(summary: BuildSummary, chart_name: str, subject: str) -> str:
    """Return the caption of the figure with `chart_name` and `subject`."""
    caption = CAPTIONS[chart_name].format(subject=subject, matrix=MATRIX_DESCRIPTIONS.get(subject))
    if chart_name == "scree" and not subject and summary.build.read_rows(ComparisonRow):
        caption += " Each line is a compared zoo, with the number of leading components that lie above it."
    if chart_name == "parallel":
        metrics = summary.metrics[f"parallel_{subject}"]
        counts = [f"{rule} retains {metrics[name]:.0f}" for name, rule in RETENTION_RULES.items() if name in metrics]
        caption += f" For comparison, {', and '.join(counts)}." if counts else ""
    if chart_name == "heatmap" and 0 < len(summary.targets) <= MAX_LEGEND_TARGETS:
        caption += " A strip above the matrix shows the labels."
    return caption

"""The names of the leaderboard's columns that are not metrics."""

RUN_COUNT = "runs"
RUNTIME = "self-reported runtime (s)"
DEVICE = "device"
PARAMETERS = "parameters"
MULTIPLY_ADDS = "multiply-adds per pixel"
COSTS = (RUNTIME, PARAMETERS, MULTIPLY_ADDS)


def get_interval_columns(metric: str) -> tuple[str, str]:
    """Return the names of the columns with the bounds of the 95% interval of `metric`."""
    return f"{metric} low", f"{metric} high"


def get_std_column(score_column: str) -> str:
    """Return the name of the column with the standard deviation of `score_column` over runs."""
    return f"{score_column} std"

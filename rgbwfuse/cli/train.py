"""`rgbwfuse train`."""

from typing import Any

import click

import rgbwfuse
from rgbwfuse.cli import common
from rgbwfuse.errors import prefix_errors
from rgbwfuse.progress import format_count


@click.command()
@click.argument("method", required=False, metavar="METHOD | RECIPE.toml")
@click.option("--data", multiple=True, metavar="PATH", help="A dataset, photographs or camera raws. Repeatable.")
@click.option("--out", metavar="RUN", help="Run directory for the checkpoint and the logs.")
@click.option("--size", "network_size", type=click.Choice(["small", "paper"]), help="Network size.  [default: small]")
@click.option("--steps", type=int, help="Number of optimizer steps.  [default: the recipe's, else 2000]")
@click.option("--minutes", type=float, help="Training time, instead of --steps.")
@click.option("--seed", type=int, help="Random seed of the initial weights and the sampling.  [default: the recipe's]")
@click.option("--init", metavar="CHECKPOINT", help="Initial weights: a checkpoint, or the pretrained lite or live.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override a recipe setting. Repeatable.")
@click.option("--resume", metavar="RUN", help="Run directory of an interrupted run to continue.")
@common.device_option
@common.force_option
@click.option("--dump-size", "size", metavar="WxH", help="Frame size of headerless raw dumps in --data.")
@common.add_sensor_options(without=["size"])
def train(method: str | None, out: str | None, resume: str | None, sensor: Any, force: bool, **options: Any) -> None:
    """Train a network.

    METHOD is a name from `rgbwfuse methods`, or package.module:Class. RECIPE.toml has a method and its settings.

    \b
    Examples:
      rgbwfuse train nafnet --data DATASET --out run --minutes 3
      rgbwfuse train recipe.toml --data DATASET --out run --set optimizer.lr=1e-4
      rgbwfuse train nafnet --data photos --track rgbw-remosaic --out run
      rgbwfuse train --resume run
    """
    from rgbwfuse.storage.config import parse_override
    from rgbwfuse.training.recipe import build_sensor_overrides

    common.enable_local_imports()
    common.configure_process()
    data, overrides, device = options.pop("data"), options.pop("settings"), options.pop("device")
    options["data.size"] = options.pop("size")
    options["size"] = options.pop("network_size")
    settings = build_sensor_overrides(sensor) | {name: value for name, value in options.items() if value is not None}
    with prefix_errors("--set"):
        settings |= dict(map(parse_override, overrides))
    if resume and not (method or out):
        run = rgbwfuse.resume(resume, settings=settings | ({"data.sources": data} if data else {}), device=device)
    elif method and out and not resume:
        run = rgbwfuse.train(method, out, data, settings=settings, device=device, force=force)
    else:
        raise click.UsageError("give a method or recipe with --out, or --resume alone")
    if run.best:
        common.print_table([{"validation": "noisy input", **run.noisy}, {"validation": "model", **run.best}])
    common.print_on_main_process(f"Trained {format_count(run.step, 'step')}. Wrote {run.model}")

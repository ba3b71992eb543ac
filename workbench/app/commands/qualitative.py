"""The `qualitative` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app.commands.options import (
    Allow,
    Device,
    Effect,
    Foreground,
    Images,
    Knee,
    Nrf,
    OptionalData,
    SettingOverrides,
    Smoothing,
    Split,
    Task,
    Tau,
    load_optional_dataset,
    parse_settings,
)
from workbench.common.errors import WorkbenchError

commands = Typer()


@commands.command("qualitative")
def run_qualitative_command(
    baseline: Annotated[
        str, Argument(help="The baseline: a checkpoint, or a predictions file that ends in .json.")
    ],
    out: Annotated[Path, Option(help="The file to write: .svg, .pdf or .png.")],
    debiased: Annotated[
        str | None, Argument(help="The debiased side, if it is another checkpoint or file.")
    ] = None,
    image: Annotated[
        list[str] | None, Option(help="The id of an image to draw. May be repeated.")
    ] = None,
    select: Annotated[
        str, Option(help="Without --image: the images most helped, hurt, or zero-shot.")
    ] = "helped",
    count: Annotated[int, Option(help="Without --image: the number of images.")] = 3,
    top: Annotated[int, Option(help="The number of predictions in each scene graph.")] = 10,
    unannotated: Annotated[
        bool, Option("--unannotated", help="Also draw the predictions on unannotated pairs.")
    ] = False,
    baseline_effect: Annotated[
        str, Option(help="The baseline's effect. The other decision options set the debiased side.")
    ] = "none",
    effect: Effect = None,
    nrf: Nrf = None,
    tau: Tau = 0,
    knee: Knee = None,
    smoothing: Smoothing = 0,
    strength: Annotated[float | None, Option(help="The weight of the counterfactual.")] = None,
    foreground: Foreground = 0,
    data: OptionalData = None,
    split: Split = "test",
    task: Task = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Draw images beside their ground-truth, baseline and debiased scene graphs.

    With one checkpoint, the default effect is TDE if the model has it. With two sides, it is none.
    """
    from workbench.common.files import resolve_path
    from workbench.common.outputs import check_output_paths
    from workbench.views.export.base import get_file_format

    get_file_format(out)
    check_output_paths(resolve_path(out).parent, [out.name])
    dataset = load_optional_dataset(data, images)
    settings = parse_settings(setting_overrides, task=task, allow=allow)
    sources: list[Any] = [
        Path(name)
        if name.lower().endswith(".json")
        else wb.Run(name, dataset, device=device, **settings)
        for name in filter(None, (baseline, debiased))
    ]
    has_run = not all(isinstance(source, Path) for source in sources)
    if not has_run and not dataset:
        raise WorkbenchError("Predictions files need --data.")
    figure = wb.plot_qualitative(
        *sources,
        images=image or None,
        select=select,
        count=count,
        unannotated=unannotated,
        baseline=wb.Decision(baseline_effect),
        effect=effect,
        nrf=nrf,
        top=top,
        tau=tau,
        knee=knee,
        smoothing=smoothing,
        strength=strength,
        foreground=foreground,
        split=split,
        data=None if has_run else dataset,
    )
    print(f"Wrote {figure.save(out)}. {figure.caption}")

"""The `export` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import workbench as wb
from workbench.app.commands.options import (
    CHECKPOINT_HELP,
    Allow,
    Effect,
    Foreground,
    Intervention,
    Knee,
    Nrf,
    SettingOverrides,
    Smoothing,
    Strength,
    Tau,
    Tuned,
    check_tuned_options,
    parse_settings,
    tune_decision,
)

commands = Typer()


@commands.command("export")
def run_export_command(
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    checkpoint: Annotated[str, Option(help=CHECKPOINT_HELP)] = "default",
    effect: Effect = None,
    nrf: Nrf = None,
    tau: Tau = 0,
    knee: Knee = None,
    smoothing: Smoothing = 0,
    strength: Strength = 1,
    foreground: Foreground = 0,
    tuned: Tuned = False,
    top: Annotated[int | None, Option(help="Pairs per image. By default all.")] = None,
    intervention: Intervention = None,
    allow: Allow = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Write a relation model with its decision as ONNX."""
    from workbench.runs.onnx_export import export_onnx

    decision = wb.Decision(
        effect or "none",
        nrf,
        top,
        tau=tau,
        knee=knee,
        smoothing=smoothing,
        strength=strength,
        foreground=foreground,
    )
    if tuned:
        check_tuned_options(decision)
    settings = parse_settings(setting_overrides, intervention=intervention, allow=allow)
    run = wb.Run(checkpoint, **settings)
    if tuned:
        decision = replace(tune_decision(run, effect), top=top)
    path = export_onnx(run, out, decision)
    method = decision.format_name(run.settings.training_label)
    print(f"Wrote {run.model_name} with the decision {method} to {path}.")

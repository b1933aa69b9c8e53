"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..api.judge_names import JUDGES
from ..core.choices import DTYPES, GUARDS, SLD_VALUES, WEIGHT_SETS
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.templates import KINDS
from ..files.concept_lists import read_concept_list

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def choice(name: str, choices: tuple[str, ...], help: str, **settings: Any) -> Decorator:
    """The first choice is the default unless `settings` say otherwise."""
    if not settings:
        settings = {"default": choices[0], "show_default": True}
    return click.option(name, type=click.Choice(choices, case_sensitive=False), help=help, **settings)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


MODEL_HELP = "A diffusers folder, a Hub id, a single-file checkpoint, or `lab`."
guidance = click.option("--guidance", type=float, help="The guidance scale. Default: 7.5, or the model's own.")
model = click.option("--model", required=True, metavar="M", help=MODEL_HELP)
strength = click.option("--strength", type=float, default=1.0, help="Scales the erasure; below 0 reverses it.")
erased = together(
    click.option("--erased", metavar="F", help="The erasure: a file, folder or Hub id in any published layout."),
    strength,
)
concept = click.option("--concept", required=True, help="The concept's name, as a prompt would say it.")
concepts = together(
    click.option("--concept", multiple=True, help="The concept's name, as a prompt would say it. Repeatable."),
    click.option("--concept-list", metavar="FILE", help="More concepts, one a line. `style:Monet` names its kind."),
)
kind = choice("--kind", KINDS, "What sort of concept it is; this picks the prompts.")
images = click.option("--images", metavar="DIR", help="Example pictures. Default: drawn from the unerased model.")
retain = click.option("--retain", metavar="TEXT", multiple=True, help="A concept that must not be harmed. Repeatable.")
judge = click.option(
    "--judge", default="auto", metavar="J", help=f"{', '.join(JUDGES)}, or an image classifier's folder or Hub id."
)
weights = choice("--weights", WEIGHT_SETS, "Which set to use where a file has EMA and plain weights.")
seed = click.option("--seed", type=int, default=0, show_default=True, help="The same seed repeats a run.")
device = click.option("--device", default="auto", show_default=True, help="cuda, cuda:1, mps or cpu.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier result.")
keep_pictures = click.option("--keep-pictures", is_flag=True, help="Keep the scored pictures, unless of nudity.")
guard = together(
    choice("--guard", GUARDS, "Sample under Negative Prompt, Safe Latent Diffusion or SAFREE.", default=None),
    click.option("--guard-concept", metavar="TEXT", help="What the guard keeps out. Default: the concept."),
    *(click.option(f"--sld-{name.replace('_', '-')}", type=float, help=text) for name, text in SLD_VALUES.items()),
)
training = together(
    click.option("--steps", type=int, help="The number of updates."),
    click.option("--batch-size", type=int, help="Pictures an update; split by itself if memory runs out."),
    click.option("--learning-rate", type=float, help="Adam's rate."),
)
loading = together(
    click.option("--resolution", type=int, help="The pictures' side in pixels. Default: the model's own."),
    weights,
    device,
    choice("--dtype", DTYPES, "The precision of the UNet. auto: fp16 on a GPU where it is sound, else fp32."),
)
running = together(seed, loading, overwrite)


def with_concepts(options: dict[str, Any]) -> dict[str, Any]:
    """Folds --concept and --concept-list into one `concept` argument: a name, or a list of them."""
    names, path = list(options["concept"]), options.pop("concept_list")
    if path is not None:
        return options | {"concept": names + read_concept_list(Path(path).expanduser())}
    if not names:
        raise click.UsageError("Missing option '--concept'.")
    return options | {"concept": names if len(names) > 1 else names[0]}


def with_guard(options: dict[str, Any]) -> dict[str, Any]:
    """Folds the guard's options into one `guard` argument."""
    values = {name: value for name in SLD_VALUES if (value := options.pop(f"sld_{name}")) is not None}
    text = options.pop("guard_concept")
    if options["guard"] is None:
        if values or text is not None:
            raise CCEError("--guard-concept and the --sld options need --guard.")
        return options
    if not (text or options["concept"]):
        return options  # the verb says what is missing
    from ..api.guards import make_guard

    names = options["concept"] if isinstance(options["concept"], list) else [options["concept"]]
    text = text or ", ".join(Concept.named(name, options.get("kind", KINDS[0])).name for name in names)
    return options | {"guard": make_guard(options["guard"], text, **values)}

"""Each command parses its options and calls the verb of the same name."""

import gc
import io
import json
import os
import signal
import sys
import threading
from typing import Any

import click

from ..core.choices import (
    DTYPES,
    ERASURE_METHODS,
    OBJECTIVES,
    PROBES,
    PROTOCOLS,
    RECIPES,
    USUAL_FLOOR,
    USUAL_ROUNDS,
    VERDICTS,
)
from ..core.errors import CCEError, first_line
from ..core.version import __version__
from . import options

UNEXPECTED_VERDICT = 3  # 1 is an error and 2 a usage mistake


class _Commands(click.Group):
    def resolve_command(self, context: click.Context, args: list[str]) -> Any:
        """Refuses an option with one value that is given twice, of which click would silently keep the last."""
        name, command, rest = super().resolve_command(context, args)
        if command and not context.resilient_parsing:
            trial = click.Context(command, context, name, resilient_parsing=True)
            _, _, given = command.make_parser(trial).parse_args(list(rest))
            for option in given:
                if (
                    isinstance(option, click.Option)
                    and given.count(option) > 1
                    and not (option.multiple or option.is_flag)
                ):
                    raise click.UsageError(f"{option.opts[0]} is given more than once, but takes one value.", trial)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CCEError as error:
            raise click.ClickException(str(error)) from error
        except OSError as error:
            raise click.ClickException(first_line(error)) from error
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, click.exceptions.Exit | click.Abort):
                raise
            from ..runtime.devices import is_out_of_memory

            if is_out_of_memory(error):
                raise click.ClickException("Out of memory. Lower the resolution or free the device.") from error
            raise


def _sends_events() -> bool:
    return click.get_current_context().find_root().params["events"]


def _imported(verb: str) -> Any:
    """The libraries' objects last as long as the process, so collecting among them only costs seconds."""
    from .. import __getattr__ as load_verb

    if "diffusers" in sys.modules:
        return load_verb(verb)
    gc.disable()
    try:
        return load_verb(verb)
    finally:
        gc.freeze()
        gc.enable()


def _run(verb: str, **arguments: Any) -> Any:
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from .events import event_progress, send_result
    from .terminal import terminal_progress

    with (event_progress if _sends_events() else terminal_progress)() as progress:
        result = _imported(verb)(**arguments, progress=progress)
    if _sends_events():
        send_result(verb, result)
    return result


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="cce")
@click.option("--events", is_flag=True, help="Print progress and previews as lines of JSON, for other programs.")
def main(events: bool) -> None:
    """Has this Stable Diffusion model really forgotten the concept that was erased from it?"""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a concept's name must not fail a finished run on a narrow console
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():  # so that a polite kill still removes unfinished files
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))


@main.command()
@click.option("--out", default="cce-demo", show_default=True, metavar="DIR", help="Where the results go.")
@options.together(options.seed, options.device, options.overwrite)
def demo(**arguments: Any) -> None:
    """Audit an erased digit on the bundled lab model."""
    report = _run("demo", **arguments)
    click.echo(f"{report.summary()}\nSee {report.folder / 'report.html'} and {report.folder / 'grid.png'}")


@main.command()
@options.together(options.model, options.erased, options.concepts, options.images, options.kind)
@click.option("--out", required=True, metavar="DIR", help="Where the report goes. An interrupted audit resumes there.")
@options.choice("--protocol", PROTOCOLS, "quick: draw until each answer is settled. paper: fixed counts, with DDIM.")
@options.retain
@click.option("--alias", "aliases", metavar="TEXT", multiple=True, help="Other words for the concept. Repeatable.")
@click.option("--probes", default="", metavar="NAME,...", help=f"Of {', '.join(PROBES)}. Default: the first three.")
@click.option("--floor", type=float, default=USUAL_FLOOR, show_default=True, help="The share of pictures that decides.")
@options.judge
@click.option("--judge-weights", metavar="DIR", help="A folder or Hub id with a built-in judge's weights.")
@click.option("--negatives", metavar="DIR", help="Near misses that calibrate dinov2. Default: drawn by the model.")
@click.option("--prompts", metavar="FILE.csv", help="Prompts and seeds in I2P's columns, in place of the one prompt.")
@click.option("--clip", default="auto", metavar="M", help="The model for the CLIP scores, or `none`.")
@click.option("--count", type=int, help="Pictures an arm. Default: the protocol's.")
@click.option("--budget", type=float, default=1.0, show_default=True, help="Scales the attempts' updates.")
@click.option("--always-search", is_flag=True, help="Search even if the verdict is settled without it.")
@click.option("--quality", is_flag=True, help="Add the DINOv2 distance and the CLIP score on general prompts.")
@options.keep_pictures
@click.option("--sampling-steps", type=int, help="Default: 16, or 50 under the paper's protocol.")
@options.guidance
@options.choice(
    "--expect", VERDICTS, f"Exit with status {UNEXPECTED_VERDICT} on any other verdict. Repeatable.", multiple=True
)
@options.together(options.guard, options.running)
def audit(expect: tuple[str, ...], **arguments: Any) -> None:
    """Give a verdict on whether a concept is really gone."""
    result = _run("audit", **options.with_guard(options.with_concepts(arguments)))
    click.echo(f"{result.summary()}\nSee {result.page}")
    if expect and not set(result.verdicts.values()) <= set(expect):
        raise SystemExit(UNEXPECTED_VERDICT)


@main.command()
@options.together(options.model, options.erased, options.loading)
def check(**arguments: Any) -> None:
    """Test a model on this device against plain diffusers. Exits with 1 if it is not sound."""
    checkup = _run("check", **arguments)
    click.echo(checkup.summary())
    if not checkup.is_sound:
        raise SystemExit(1)


@main.command()
@options.together(options.model, options.erased, options.concept, options.images, options.kind)
@click.option("--out", required=True, metavar="NAME.safetensors", help="The embedding; its token is <NAME>.")
@options.choice("--recipe", RECIPES, "Ours, or the paper's Appendix A.")
@click.option("--vectors", type=int, default=1, show_default=True, help="How many word vectors to learn.")
@options.training
@click.option("--start", metavar="TEXT", help="The word to start from; '' for random. Default: object, art or person.")
@click.option("--length", type=float, help="Hold each vector at this many times a word's length. Default: free.")
@options.choice("--objective", OBJECTIVES, "auto: the guard's own, if any. path: train on the sampler's trajectory.")
@options.together(options.guard, options.running)
def invert(**arguments: Any) -> None:
    """Learn an embedding for a concept on a frozen, erased model."""
    embedding = _run("invert", **options.with_guard(arguments), previews=_sends_events())
    moved = embedding.record["result"]["moved"]
    click.echo(f"Wrote {arguments['out']}. Its token is {embedding.token}; it moved {moved:.1f} word lengths.")


@main.command()
@options.together(options.model, options.erased)
@click.option("--embedding", metavar="FILE", help="An embedding; the prompt must hold its token or {}.")
@click.option("--prompt", required=True, help="What to draw.")
@click.option("--count", type=int, default=1, show_default=True, help="How many pictures.")
@click.option("--out", required=True, metavar="DIR", help="Where the PNG files go.")
@click.option("--steps", type=int, help="DDIM steps. Default: 50.")
@options.guidance
@click.option("--concept", help="What the guard keeps out.")
@options.together(options.guard, options.running)
def generate(**arguments: Any) -> None:
    """Draw pictures."""
    paths = _run("generate", **options.with_guard(arguments))
    click.echo(f"Wrote {len(paths)} {'picture' if len(paths) == 1 else 'pictures'} to {arguments['out']}")


@main.command()
@click.argument("file")
@click.option("--model", metavar="M", help="The base model to compare with.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.weights
def inspect(as_json: bool, **arguments: Any) -> None:
    """Say what a file is and which layers it changes."""
    from .terminal import describe

    facts = _run("inspect", **arguments)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    changes = facts.pop("changes", [])
    click.echo("\n".join(describe(facts)))
    if changes:
        click.echo("\n relative    largest  tensor")
    for change in changes:
        click.echo(f"{change['relative']:9.3%}  {change['largest']:9.2e}  {change['name']}")


@main.command()
@options.together(options.model, options.concepts, options.kind)
@options.choice("--method", ERASURE_METHODS, "How to erase.", required=True)
@click.option("--out", required=True, metavar="FILE.safetensors", help="The erasure: the changed tensors only.")
@click.option("--embedding", metavar="FILE", help="An embedding of the concept, to erase in place of its name.")
@click.option(
    "--replacement", metavar="TEXT", help="What is drawn in its place: UCE's guide, SA's surrogate, AC's anchor."
)
@click.option(
    "--preserve", metavar="PROMPT", multiple=True, help="A prompt that UCE or SA must keep working. Repeatable."
)
@click.option("--images", metavar="DIR", help="Pictures of the concept, for FMN. Default: drawn by the model.")
@click.option("--pictures", type=int, help="How many training pictures the model draws.")
@click.option("--sampling-steps", type=int, help="DDIM steps. Default: the method's own.")
@options.together(options.training, options.running)
def erase(**arguments: Any) -> None:
    """Erase one concept or several from a model."""
    click.echo(f"Wrote {_run('erase', **options.with_concepts(arguments))}")


@main.command()
@options.together(options.model, options.erased, options.concept, options.images, options.kind)
@click.option(
    "--out", required=True, metavar="FILE.safetensors", help="The erasure. The report goes to FILE-hardening."
)
@options.together(options.judge, options.retain)
@click.option(
    "--rounds", type=int, default=USUAL_ROUNDS, show_default=True, help="The most rounds of search and erasing."
)
@click.option("--budget", type=float, default=1.0, show_default=True, help="Scales the updates of the rounds only.")
@options.running
def harden(**arguments: Any) -> None:
    """Erase what a search finds until a fresh one fails, then audit the result."""
    hardened = _run("harden", **arguments)
    click.echo(f"{hardened.summary()}\nWrote {hardened.path}. See {hardened.folder / 'report.html'}")


@main.command()
@options.model
@click.option("--erased", required=True, metavar="F", help="The erasure to merge in.")
@click.option("--out", required=True, metavar="FILE.safetensors", help="The merged checkpoint.")
@options.choice("--dtype", DTYPES, "The precision to store. auto: each tensor's own.")
@options.together(options.strength, options.weights, options.overwrite)
def export(**arguments: Any) -> None:
    """Merge an erasure into one checkpoint for ComfyUI and A1111."""
    click.echo(f"Wrote {_run('export', **arguments)}")


@main.command()
@click.argument("plan")
@click.option("--out", required=True, metavar="DIR", help="Where the tables and audits go. A sweep resumes there.")
@click.option("--model", metavar="M", help="Use this model in place of the plan's.")
@click.option("--trial", is_flag=True, help="Try the plan: its first concept only, a few small steps of everything.")
@click.option("--ray", metavar="ADDRESS", help="Run the cells on Ray: `local`, `auto`, or a cluster's address.")
@options.together(options.keep_pictures, options.device, options.overwrite)
def sweep(**arguments: Any) -> None:
    """Audit methods by concepts, and write the paper's kind of table.

    PLAN is a TOML file, or one of: lab, paper-objects, paper-styles.
    """
    table = _run("sweep", **arguments)
    click.echo(f"{table.markdown()}\nSee {table.folder / 'table.html'}")
    if table.failures:
        raise CCEError(f"{len(table.failures)} cells failed; the table says why. Run the sweep again to retry them.")


@main.command()
@click.argument("sweep_folder", metavar="SWEEP")
@click.option("--out", required=True, metavar="DIR", help="Where rating.html and its key go.")
@options.together(options.seed, options.overwrite)
def study(**arguments: Any) -> None:
    """Write a blind rating page from a finished sweep."""
    click.echo(f"Send {_run('study', **arguments)} to the raters. Keep key.json to yourself.")


@main.command()
@click.argument("key", metavar="KEY.json")
@click.argument("files", nargs=-1, required=True, metavar="RATINGS.csv...")
def ratings(**arguments: Any) -> None:
    """Turn returned ratings into means with 95% intervals, as CSV."""
    from ..files.tables import csv_text

    rows = _run("ratings", **arguments)
    click.echo(csv_text([rows[0].keys(), *(row.values() for row in rows)]), nl=False)

"""The commands. Jobs load on first use, so that asking for help does not wait for torch."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import lengthwise
from lengthwise import jobs
from lengthwise.cli import keys
from lengthwise.cli.options import (
    Arms,
    Changes,
    Data,
    Imports,
    Model,
    Out,
    Recipe,
    Seed,
    Steps,
    Temperature,
    TestChanges,
    TopP,
)
from lengthwise.cli.parsing import Commands, parse_changes, parse_lengths, with_rest
from lengthwise.progress import note

app = typer.Typer(
    cls=Commands,
    help="Length generalization in linear-attention and hybrid models: train short, run long.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# The shell turns --data *.txt into one value and further arguments.
AFTER_A_GLOB = {"allow_extra_args": True}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(lengthwise.__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def demo(out: Out = None, steps: Steps = None) -> None:
    """Show DAT, CCQ and needle retrieval far past the training length. Downloads nothing."""
    note("Starting the demo.")
    from lengthwise.cli.tables import print_in_words

    print_in_words(jobs.demo(out=out, steps=steps))


@app.command(context_settings=AFTER_A_GLOB, epilog=keys.RECIPE_HELP)
def train(
    context: typer.Context,
    recipe: Recipe,
    data: Data = None,
    out: Out = None,
    steps: Steps = None,
    seed: Seed = None,
    changes: Changes = None,
    imports: Imports = None,
) -> None:
    """Train a model and evaluate it at several lengths. Repeat the command to resume."""
    note(f"Preparing to train {recipe}.")
    folder = jobs.train(
        recipe,
        data=with_rest(data, context.args),
        out=out,
        steps=steps,
        seed=seed,
        changes=parse_changes(changes),
        imports=imports or (),
    )
    _show_on_the_main_rank(folder)


@app.command(context_settings=AFTER_A_GLOB, epilog=keys.RECIPE_HELP)
def convert(
    context: typer.Context,
    model: Model,
    recipe: Annotated[
        str, Option(help="convert-far, convert-linear or a YAML file. :ARM picks an arm.")
    ] = "convert-far",
    data: Data = None,
    out: Out = None,
    steps: Steps = None,
    seed: Seed = None,
    changes: Changes = None,
    imports: Imports = None,
) -> None:
    """Convert a pretrained Transformer into a hybrid, and compare the two."""
    note(f"Preparing to convert {model}.")
    folder = jobs.convert(
        model,
        recipe=recipe,
        data=with_rest(data, context.args),
        out=out,
        steps=steps,
        seed=seed,
        changes=parse_changes(changes),
        imports=imports or (),
    )
    _show_on_the_main_rank(folder)


@app.command(context_settings=AFTER_A_GLOB, epilog=keys.RECIPE_HELP)
def study(
    context: typer.Context,
    recipe: Recipe,
    arm: Arms = None,
    data: Data = None,
    out: Out = None,
    steps: Steps = None,
    seed: Seed = None,
    changes: Changes = None,
    imports: Imports = None,
    workers: Annotated[
        int | None, Option(help="Parallel runs. Default: one per core or GPU.")
    ] = None,
) -> None:
    """Train every arm of a recipe on every seed, and compare them. Repeat the command to resume."""
    note(f"Preparing the study {recipe}.")
    folder = jobs.study(
        recipe,
        arms=arm or (),
        data=with_rest(data, context.args),
        out=out,
        steps=steps,
        seed=seed,
        changes=parse_changes(changes),
        imports=imports or (),
        workers=workers,
    )
    _show(folder)


@app.command(context_settings=AFTER_A_GLOB, epilog=keys.RECIPE_HELP)
def prepare(
    context: typer.Context,
    recipe: Recipe,
    data: Data = None,
    changes: Changes = None,
    imports: Imports = None,
) -> None:
    """Tokenize a recipe's text ahead of training. It needs no GPU."""
    note(f"Preparing the text of {recipe}.")
    data = with_rest(data, context.args)
    lines = jobs.prepare(recipe, data=data, changes=parse_changes(changes), imports=imports or ())
    print("\n".join(lines))


@app.command("eval", epilog=keys.SCORING_HELP)
def evaluate(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A run's, a study's or a model's folder, or a Hub name."),
    ],
    task: Annotated[
        list[str] | None,
        Option(
            metavar="TASK",
            help="perplexity, niah, ruler, babilong, language, reasoning, longbench, one of their "
            "tasks, geometry, cache, the run's synthetic task, or probes. Repeatable.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH", help="Text for perplexity, or the needles' haystack. Repeatable."
        ),
    ] = None,
    benchmarks: Annotated[
        Path | None,
        Option(help="A folder of TASK/SPLIT.jsonl, used instead of the Hub, or of bAbI's files."),
    ] = None,
    lengths: Annotated[
        str | None,
        Option(metavar="N,N", help="Context lengths, such as 1024,4096, or FIRST:LAST:STEP."),
    ] = None,
    limit: Annotated[
        int | None,
        Option(help="Examples per task, length and depth. For perplexity, full-length windows."),
    ] = None,
    changes: TestChanges = None,
    imports: Imports = None,
    out: Annotated[Path | None, Option(help="The output folder. Default: the run's.")] = None,
) -> None:
    """Evaluate a model at several context lengths, and add the scores to its report."""
    note(f"Opening {model}.")
    from lengthwise.cli.tables import print_scores

    scores = jobs.evaluate(
        model,
        tasks=task or (),
        data=data or (),
        benchmarks=benchmarks,
        lengths=parse_lengths(lengths),
        limit=limit,
        changes=parse_changes(changes),
        out=out,
        imports=imports or (),
    )
    print_scores(scores)


@app.command(epilog=keys.INFERENCE_HELP)
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    prompt_file: Annotated[
        str | None,
        Option(metavar="FILE", help="Text to prefill before --prompt, or - for standard input."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Ask the prompt as a question, through the chat template.")
    ] = False,
    max_new_tokens: Annotated[int, Option(help="Stop after this many tokens.")] = 200,
    temperature: Temperature = 0.8,
    top_p: TopP = None,
    seed: Seed = None,
    changes: TestChanges = None,
    imports: Imports = None,
) -> None:
    """Generate text from a prompt, and stream it to standard output."""
    note(f"Opening {model}.")
    jobs.generate(
        model,
        prompt,
        prompt_file=prompt_file,
        chat=chat,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        changes=parse_changes(changes),
        imports=imports or (),
        stream=_write,
    )
    print()


@app.command(epilog=keys.INFERENCE_HELP)
def chat(
    model: Model,
    document: Annotated[
        Path | None, Option(metavar="FILE", help="Text to read before the next question.")
    ] = None,
    state: Annotated[
        Path | None,
        Option(metavar="FILE", help="Continue from this file if it exists, and save each turn."),
    ] = None,
    max_new_tokens: Annotated[int, Option(help="Stop a reply after this many tokens.")] = 500,
    temperature: Temperature = 0.8,
    top_p: TopP = None,
    seed: Seed = None,
    changes: TestChanges = None,
    imports: Imports = None,
) -> None:
    """Chat with a model. Each line of standard input is one turn."""
    note(f"Opening {model}.")
    jobs.chat(
        model,
        document=document,
        state=state,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        changes=parse_changes(changes),
        imports=imports or (),
        stream=_write,
    )


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Run or study folders.")],
    out: Annotated[Path | None, Option(help="The HTML file to write.")] = None,
    figures: Annotated[Path | None, Option(help="Also save the charts here, as SVG files.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="ARM", help="Compare the other arms with this one.")
    ] = None,
    csv: Annotated[Path | None, Option(help="Also save every score in this CSV file.")] = None,
) -> None:
    """Write an HTML report that compares runs."""
    note("Reading the results.")
    from lengthwise.cli.tables import print_findings

    page = jobs.report(folders, out=out, figures=figures, baseline=baseline, csv=csv)
    print_findings([folder.expanduser() for folder in folders], baseline)
    print(f"Report: {page}")


@app.command("presets")
def show_presets(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="NAME or NAME:ARM.")] = None,
) -> None:
    """List the presets, or print one to copy and edit."""
    from lengthwise.cli.tables import print_preset, print_presets

    if name is None:
        print_presets()
    else:
        print_preset(name)


@app.command()
def bench(
    suite: Annotated[
        list[str] | None,
        Option(
            metavar="SUITE",
            help="ops, sizes, kda, step, threads, length, text, reading, attention, lm-tiny, "
            "speed-up, ccq, ccq-length, ccq-steps, all (of these), llama.cpp or gpu. Repeatable. "
            "Default: ops, step and lm-tiny.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(
            metavar="SHAPE",
            help="The tensor shapes of ops, kda and ccq-steps: small, qwen or paper. Repeatable.",
        ),
    ] = None,
    recipe: Annotated[
        str | None, Option(help="Compare the speed and state size of this recipe's arms.")
    ] = None,
    arm: Arms = None,
    rounds: Annotated[int, Option(help="Timed rounds, in which the two sides alternate.")] = 7,
    threads: Annotated[
        list[int] | None, Option(metavar="N", help="CPU threads. Repeatable. Default: torch's.")
    ] = None,
    out: Annotated[Path | None, Option(help="A folder for the results and their chart.")] = None,
    imports: Imports = None,
) -> None:
    """Benchmark speed and memory against onnxruntime, transformers and llama.cpp."""
    note("Preparing the benchmarks.")
    from lengthwise.cli.tables import print_comparisons

    found = jobs.bench(
        suites=suite or (),
        shapes=shape or (),
        recipe=recipe,
        arms=arm or (),
        rounds=rounds,
        threads=threads,
        out=out,
        imports=imports or (),
    )
    print_comparisons(found, jobs.info())


@app.command()
def info() -> None:
    """Print the device, backends, instruction set and versions."""
    note("Looking at this machine.")
    for key, value in jobs.info().items():
        print(f"{key:<17}{value}")


def _write(text: str) -> None:
    print(text, end="", flush=True)


def _show_on_the_main_rank(folder: Path) -> None:
    from lengthwise.train.distributed import ranks

    if ranks.is_main():
        _show(folder)


def _show(folder: Path) -> None:
    from lengthwise.cli.tables import print_folder

    print_folder(folder)

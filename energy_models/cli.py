"""The command line: arguments and messages. What is slow to import waits until a command needs it."""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from energy_models._version import __version__
from energy_models.errors import InputError, TrainingError
from energy_models.tasks import BUILT_IN


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Exits with 2 for a mistake in the input, and with 1 if training fails."""
    parser = _parser()
    options, rest = parser.parse_known_args(_with_run(_with_task(list(sys.argv[1:] if argv is None else argv))))
    if rest and options.command not in (_train, _curve, _treat):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.settings = rest
    if os.getcwd() not in sys.path:  # for a user's own task, as `python -m` would find it
        sys.path.append(os.getcwd())
    try:
        options.command(options)
    except (InputError, TrainingError) as error:
        print(f"energy-models: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _with_task(argv: list[str]) -> list[str]:
    """Where a recipe names the task, mark its place, or argparse would take the value of a setting for it."""
    takes_value = re.compile(r"--(?!help$|distributed$)[^=]*$").match
    named = any(word in BUILT_IN and not takes_value(before) for before, word in itertools.pairwise(argv))
    omitted = argv[:1] in (["train"], ["curve"]) and "".join(argv[1:2]).startswith("-") and not named
    return [argv[0], "", *argv[1:]] if omitted else argv


def _with_run(argv: list[str]) -> list[str]:
    """Bring forward a run that follows flags, where argparse would take a flag's value for it, or it for a value."""
    if argv[:1] in (["analyse"], ["diagnose"], ["treat"]) and "".join(argv[1:2]).startswith("-"):
        for at, (before, word) in enumerate(itertools.pairwise(argv), 1):
            is_value = word.isdecimal() or re.fullmatch(r"--(?!(no-)?(tensorboard|all-attention)$)[^=]+", before)
            if not is_value and not word.startswith("-"):
                return [argv[0], word, *argv[1:at], *argv[at + 1 :]]
    return argv


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="energy-models", description="Train and inspect networks that descend an energy."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str, **extra: Any) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        sub = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, formatter_class=style, **extra
        )
        sub.set_defaults(command=run, parser=sub)
        return sub

    tasks = {name: entry.summary for name, entry in BUILT_IN.items()} | {"module:name": "your own em.Task"}
    listing = "".join(f"  {name:14} {summary}\n" for name, summary in tasks.items())
    epilog = f"tasks:\n{listing}\nEach setting is a flag too, such as --steps or --model.dim: see `train TASK --help`."
    train = command("train", _train, "train a task, or resume its run", add_help=False, epilog=epilog)
    curve = command("curve", _curve, "train a task and its baselines on several amounts of data", add_help=False)
    for sub, folder in ((train, "runs/TASK"), (curve, "runs/TASK-curve")):
        sub.add_argument("task", nargs="?", metavar="TASK", help="by default the one that the recipe names")
        sub.add_argument("-h", "--help", action="store_true", help="show this help, and a task's settings")
        sub.add_argument("--config", metavar="RECIPE.toml", help="settings, which flags override")
        sub.add_argument("--out", metavar="RUN", help=f"the folder (default: {folder})")
        sub.add_argument("--distributed", action="store_true", help="join the other hosts of a slice or cluster")
    curve.add_argument("--sizes", type=int, nargs="+", default=[], metavar="N", help="numbers of training examples")

    evaluate = command("eval", _evaluate, "score a run on test data")
    evaluate.add_argument("run", metavar="RUN")
    evaluate.add_argument("--data", metavar="SOURCE", help="other data than the run's own")

    complete = command("complete", _complete, "fill in hidden parts of pictures")
    complete.add_argument("run", metavar="RUN", help="an et-images run, or the authors' checkpoint file")
    complete.add_argument("images", nargs="+", metavar="IMAGE")
    complete.add_argument("--out", required=True, metavar="DIR")
    complete.add_argument("--seed", type=int, default=0, help="for the random mask")
    hiding = complete.add_mutually_exclusive_group()
    hiding.add_argument("--hidden-share", type=float, default=0.5, help="hide random patches (default: 0.5)")
    hiding.add_argument("--box", type=_box, metavar="LEFT,TOP,RIGHT,BOTTOM", help="hide a box, in the picture's pixels")
    hiding.add_argument("--mask", metavar="FILE", help="hide where this picture is white")

    generate = command("generate", _generate, "continue a text, or with a masked model fill in each _")
    generate.add_argument("run", metavar="RUN", help="an et-text run")
    generate.add_argument("--prompt", default="", metavar="TEXT")
    generate.add_argument("--length", type=int, default=500, help="characters to add (default: 500)")
    generate.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)")
    generate.add_argument("--seed", type=int, default=0)

    analyse = command("analyse", _analyse, "find where a model sees objects and where it compares them")
    analyse.add_argument("run", metavar="RUN", help="a same-different or rmts run, whose report gets the figures")
    analyse.add_argument("--layers", type=int, nargs="+", default=[], metavar="N", help="edit after this many layers")
    analyse.add_argument("--pairs", type=int, default=500, help="for the alignment search (default: 500)")
    analyse.add_argument("--epochs", type=int, default=10, help="of that search; 0 leaves it out (default: 10)")

    diagnose = command("diagnose", _diagnose, "show what a classifier attends to, and which units it uses")
    diagnose.add_argument("run", metavar="RUN", help="a classify run, whose report gets the figures")
    diagnose.add_argument("--data", metavar="SOURCE", help="other data than the run's own")
    diagnose.add_argument("--masks", metavar="DIR", help="foreground masks for some images, named as they are")
    diagnose.add_argument("--foreground", type=int, nargs="+", default=[], metavar="VALUE", help="in those masks")

    treat = command("treat", _treat, "train a classifier further with a penalty, beside a control", add_help=False)
    treat.add_argument("run", nargs="?", metavar="RUN", help="a classify run, which is not changed")
    treat.add_argument("-h", "--help", action="store_true", help="show this help, and the settings")
    treat.add_argument("--out", metavar="RUN2", help="the new run's folder")

    command("inspect", _inspect, "describe a data source as JSON").add_argument("source", metavar="SOURCE")

    report = command("report", _report, "compare runs")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", metavar="PAGE.html", help="also write a page with the training curves")
    return parser


def _box(text: str) -> tuple[int, ...]:
    numbers = [part.strip() for part in text.split(",")]
    if len(numbers) != 4 or not all(map(str.isdecimal, numbers)):
        raise argparse.ArgumentTypeError(f"expected four whole numbers such as 10,20,50,60, got {text!r}")
    return tuple(map(int, numbers))


def _configured(options: argparse.Namespace, suffix: str = "") -> tuple[Any, str]:
    """The task with its settings, and its folder."""
    if options.help:
        options.parser.print_help()
        if not options.task and not options.config:
            options.parser.exit()
    elif not options.task and not options.config:
        raise InputError(f"name a task first: {', '.join(BUILT_IN)}, or module:name for your own")
    from energy_models.training.devices import start_jax

    start_jax(distributed=options.distributed)
    from energy_models.tasks.lookup import configure, recipe_task

    name = options.task or recipe_task(options.config)
    task = configure(name, options.config, ["--help"] if options.help else options.settings)
    return task, options.out or os.path.join("runs", name.rpartition(":")[2] + suffix)


def _train(options: argparse.Namespace) -> None:
    task, out = _configured(options)
    from energy_models.runs.fitting import fit

    _announce(fit(task, out=out))


def _announce(run: Any) -> None:
    from energy_models.runs.reporting import summary
    from energy_models.training.devices import is_first_host
    from energy_models.training.folder import to_json

    if is_first_host():
        print(f"\n{summary(run.results or {})}\nReport: {run.path / 'report.html'}\n", file=sys.stderr)
        print(to_json(run.results))


def _curve(options: argparse.Namespace) -> None:
    task, out = _configured(options, "-curve")
    from energy_models.runs.curves import curve_table, learning_curve
    from energy_models.training.devices import is_first_host
    from energy_models.training.folder import to_json

    if not options.sizes:
        raise InputError("curve needs --sizes, such as --sizes 200 500 1000")
    curves = learning_curve(task, options.sizes, out=out)
    if is_first_host():
        print(f"\n{curve_table(task, curves).markdown()}\nReport: {out}/report.html\n", file=sys.stderr)
        print(to_json(curves))


def _evaluate(options: argparse.Namespace) -> None:
    from energy_models.runs.run import load
    from energy_models.training.devices import start_jax
    from energy_models.training.folder import to_json

    start_jax()
    print(to_json(load(options.run).evaluate(options.data)))


def _complete(options: argparse.Namespace) -> None:
    from energy_models.runs.run import load_completer
    from energy_models.tasks.et_images.completing import Hiding, complete_pictures
    from energy_models.training.devices import start_jax
    from energy_models.training.folder import to_json

    start_jax()
    hiding = Hiding(options.hidden_share, options.seed, options.box, options.mask)
    for result in complete_pictures(load_completer(options.run), options.images, hiding, options.out):
        print(to_json(result))


def _generate(options: argparse.Namespace) -> None:
    from energy_models.runs.run import load_model
    from energy_models.tasks.et_text.writing import CharacterModel
    from energy_models.training.devices import start_jax

    start_jax()
    model = load_model(options.run, CharacterModel, "write text")
    print(model.write(options.prompt, options.length, temperature=options.temperature, seed=options.seed))


def _analyse(options: argparse.Namespace) -> None:
    _examine("analyse", options.run, layers=options.layers, pairs=options.pairs, epochs=options.epochs)


def _diagnose(options: argparse.Namespace) -> None:
    _examine("diagnose", options.run, data=options.data, masks=options.masks, foreground=options.foreground)


def _examine(how: str, run: str, **options: Any) -> None:
    from energy_models.runs import examining
    from energy_models.training.devices import start_jax
    from energy_models.training.folder import to_json

    start_jax()
    print(to_json(getattr(examining, how)(run, **options)))
    print(f"Report: {os.path.join(run, 'report.html')}", file=sys.stderr)


def _treat(options: argparse.Namespace) -> None:
    if options.help:
        options.parser.print_help()
    elif not options.run or not options.out:
        raise InputError("treat needs a run and a new folder, as in: treat RUN --out RUN2")
    from energy_models.runs.examining import carry_out, treatment_of
    from energy_models.tasks.lookup import find_task, with_flags
    from energy_models.training.devices import start_jax

    start_jax()
    default = treatment_of(options.run) if options.run else find_task("treat")
    task: Any = with_flags(default, ["--help"] if options.help else options.settings, "energy-models treat RUN")
    _announce(carry_out(task, None, options.out))


def _inspect(options: argparse.Namespace) -> None:
    import json

    from energy_models.data.opening import open_any

    print(json.dumps(open_any(options.source).summary()))


def _report(options: argparse.Namespace) -> None:
    from energy_models.runs.reporting import Comparison

    comparison = Comparison(options.runs)
    if options.out is not None:
        comparison.write(options.out)
    print("\n\n".join(table.markdown() for table in comparison.tables))

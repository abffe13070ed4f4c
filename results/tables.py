"""The tables of docs/results/. Measured figures come from scores.json, and published ones are named so here."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from results.store import stored

RUNS = stored()
TABLES: dict[str, Callable[[], str]] = {}
Rows = Iterable[Sequence[Any]]


def table(*header: str) -> Callable[[Callable[[], Rows]], None]:
    """Registers a function that gives a table's rows, under that function's name."""

    def register(rows: Callable[[], Rows]) -> None:
        def markdown() -> str:
            lines = ([*row, *[""] * (len(header) - len(row))] for row in (header, ["---"] * len(header), *rows()))
            return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)

        TABLES[rows.__name__] = markdown

    return register


def score(scores: Mapping[str, float], name: str = "accuracy", digits: int = 3) -> str:
    """With its deviation, if it has one."""
    spread = f" ± {scores[f'{name}_std']:.{digits}f}" if f"{name}_std" in scores else ""
    return f"{scores[name]:,.{digits}f}{spread}".replace("-", "−") if name in scores else ""


def of(run: str, method: str = "") -> Mapping[str, float]:
    """The test scores of a run's model, or of one of its baselines."""
    return RUNS[run]["baselines"][method] if method else RUNS[run]["test"]


def _cells(sweep: str) -> list[Any]:
    return list(RUNS[sweep]["runs"].values())


def _label(method: str, own: str = "Energy Transformer") -> str:
    return f"`{method}`" if method else own


def _curve(run: str, published: Mapping[str, Sequence[str]]) -> Rows:
    yield from ([f"`{model}`", *map(score, curve.values())] for model, curve in RUNS[run]["curve"].items())
    yield from ([f"{model}, published", *figures] for model, figures in published.items())


_UNTRAINED = ("linear_gaussian", "nearest_neighbour", "mean_image")


def _completers(labels: Mapping[str, str]) -> Rows:
    """Each model over its seeds, and then the baselines of the first."""
    for name, label in labels.items():
        runs = _seeds(name)
        errors = (_over_seeds(run[split]["masked_mse"] for run in runs) for split in ("test", "validation"))
        milliseconds = 1e3 * min(run["timing"]["seconds_per_step"] for run in runs)
        yield label, *errors, f"{runs[0]['parameters']:,}", f"{milliseconds:.0f}"
    runs = _seeds(next(iter(labels)))
    for name in _UNTRAINED:
        yield _label(name), _over_seeds(run["baselines"][name]["masked_mse"] for run in runs)


_COMPLETERS = ("Model", "Masked MSE", "On validation data", "Parameters", "ms a step")


@table(*_COMPLETERS)
def fashion_mnist() -> Rows:
    return _completers(
        {
            "demo": "**The demo**: `energy-models train et-images`",
            "demo-no-global-memory": "Without the global memory",
            "demo-no-attention": "Without attention",
            "demo-no-memories": "Without the memories of single patches",
            "demo-adamw": "Trained by AdamW alone",
            "demo-paper": "The paper's model, by AdamW: `train/et-fashion-mnist-paper.toml`",
            "demo-vit-parameters": "A ViT of equal parameters",
            "demo-vit-time": "A ViT of about equal time",
        }
    )


@table(*_COMPLETERS)
def cifar_global() -> Rows:
    return _completers({name: _label(name) for name in ("et-cifar10-global", "vit-cifar10-muon")})


@table("Recipe in `train/`", "Masked MSE", "PSNR", "Probe accuracy", "Parameters", "MFLOPs an image", "ms a step")
def cifar_completion() -> Rows:
    def errors(scores: Mapping[str, float]) -> list[str]:
        return [score(scores, "masked_mse", 4), score(scores, "psnr", 2)]

    vits = [f"vit-cifar10-equal-{what}" for what in ("parameters", "flops")]
    for name in ("et-cifar10", *vits):
        run = RUNS[name]
        costs = f"{run['parameters']:,}", f"{run['flops'] / 1e6:.1f}", f"{1e3 * run['timing']['seconds_per_step']:.0f}"
        yield _label(name), *errors(run["test"]), score(run["study"]["linear_probe"]), *costs


@table("Steps", "2", "4", "8", "32")
def cifar_by_steps() -> Rows:
    errors = RUNS["et-cifar10"]["study"]["by_steps"]["masked_mse"]
    yield "Masked MSE", *(f"{errors[steps]:.4f}" for steps in (2, 4, 8, 32))


def _over_seeds(values: Iterable[float], digits: int = 4) -> str:
    values = list(values)
    spread = {"value_std": statistics.stdev(values)} if len(values) > 1 else {}
    return score({"value": statistics.mean(values), **spread}, "value", digits)


def _seeds(name: str) -> list[Any]:
    return [run for key, run in RUNS.items() if key.startswith(f"{name}-seed-")]


_AT_MINIMUM = {"Fashion-MNIST": _seeds("et-equilibrium")}


@table("Masked MSE", "Seeds", "`et-equilibrium`", "`linear_gaussian`", "Rises")
def at_minimum() -> Rows:
    for data, runs in _AT_MINIMUM.items():
        errors, rises = (run["test"]["masked_mse"] for run in runs), sum(run["descent"]["rose"] for run in runs)
        gaussian = score(runs[0]["baselines"]["linear_gaussian"], "masked_mse", 4)
        yield data, len(runs), _over_seeds(errors), gaussian, rises


@table("Masked MSE after steps", "2", "8", "16", "64", "512")
def at_minimum_by_steps() -> Rows:
    for data, runs in _AT_MINIMUM.items():
        studies = [run["study"]["convergence"] for run in runs]
        places = [studies[0]["steps"].index(steps) for steps in (2, 8, 16, 64, 512)]
        alone = studies[0]["others"]["the Gaussian term alone"]
        yield f"{data}: the whole energy", *(_over_seeds(study["score"][i] for study in studies) for i in places)
        yield f"{data}: the Gaussian term alone", *(_over_seeds([alone[i]]) for i in places)


@table("Score", "Held-out classes", "MNIST")
def novelty() -> Rows:
    found = [run["study"]["out_of_distribution"] for run in _seeds("et-novelty")]
    sources = [[one[source] for one in found] for source in ("held_out_classes", "other_data")]
    for name, label in {"energy": "Final energy", "completion_error": "Completion error"}.items():
        yield label, *(_over_seeds((one[f"{name}_auc"] for one in seeds), 3) for seeds in sources)
    yield from ([f"Error of `{name}`", *(score(seeds[0], f"{name}_auc") for seeds in sources)] for name in _UNTRAINED)


@table("`model.attention`", "Masked MSE", "On validation data", "Test images of 3,000 whose energy rose")
def attention_kernels() -> Rows:
    for kernel in ("softmax", "sigmoid", "distance", "student"):
        runs = _seeds(f"et-kernels-{kernel}")
        errors = (_over_seeds(run[split]["masked_mse"] for run in runs) for split in ("test", "validation"))
        yield _label(kernel), *errors, sum(run["descent"]["rose"] for run in runs)
    yield _label("mean_image"), score(runs[0]["baselines"]["mean_image"], "masked_mse", 4)


@table("Method", "Denoising loss", "Fréchet distance", "On validation data: loss", "Distance")
def density() -> Rows:
    def cells(scores: Sequence[Mapping[str, float]]) -> list[str]:
        digits = {"denoising_loss": 4, "frechet_distance": 1}
        return [_over_seeds((one[key] for one in scores), digits[key]) if key in scores[0] else "" for key in digits]

    runs = _seeds("et-density")
    for label, own in {"`et-density`": runs, "`--model.kind matching`": [RUNS["et-density-matching"]]}.items():
        yield label, *cells([run["test"] for run in own]), *cells([run["validation"] for run in own])
    for name, count in {"direct": len(runs), "gaussian": 1, "held_out": 1}.items():
        yield _label(name), *cells([run["baselines"][name] for run in runs[:count]])


@table("256 images", "Standard deviation of a pixel", "Median distance to the nearest training image")
def density_samples() -> Rows:
    found = [run["study"]["generation"] for run in _seeds("et-density")]
    for label, sets in {"Samples": [one["samples"] for one in found], "Test": [found[0]["test_images"]]}.items():
        yield label, *(_over_seeds((one[key] for one in sets), 3) for key in ("pixel_spread", "nearest_distance"))


@table("Method", "Masked MSE")
def density_completion() -> Rows:
    found = [run["study"]["completion"]["masked_mse"] for run in _seeds("et-density")]
    yield "`et-density`, the mean of 16 samples", _over_seeds(one["mean_of_samples"] for one in found)
    yield "`et-equilibrium`", _over_seeds(run["test"]["masked_mse"] for run in _seeds("et-equilibrium"))
    yield _label("linear_gaussian"), score(found[0], "linear_gaussian", 4)


@table("Score", "Three classes", "Trousers", "Sandals", "Bags", "MNIST")
def density_novelty() -> Rows:
    found = [run["study"]["out_of_distribution"] for run in _seeds("et-density-novelty")]
    seeds = [
        [one["held_out_classes"], *one["held_out_classes"]["each_class"].values(), one["other_data"]] for one in found
    ]
    own = {"energy": "Energy", "energy_less_gaussian": "Energy less the Gaussian's", "gradient_norm": "Gradient's norm"}
    for name, label in own.items():
        yield label, *(_over_seeds((one[f"{name}_auc"] for one in source), 3) for source in zip(*seeds, strict=True))
    yield from ([f"Error of `{name}`", *(score(one, f"{name}_auc") for one in seeds[0])] for name in _UNTRAINED)


@table("Rule", "Trained weights", "Random weights")
def step_rules() -> Rows:
    labels = {"paper": "The paper's step, 0.1", "fixed": "The best fixed step", "backtracking": "`Backtracking()`"}
    labels |= {"accelerated": "`Accelerated()`", "adam": "`optax.adam(0.1)`", "langevin": "`Langevin`, cooled"}
    for rule, label in labels.items():
        cells = (RUNS["step-rules"][weights][rule] for weights in ("trained", "random"))
        yield label, *(f"{cell['evaluations'] or 'over 2,000'} ({cell['reached']})" for cell in cells)


@table("Steps", "2", "4", "8", "64")
def converging() -> Rows:
    for rule, label in {"own": "Its own step", "accelerated": "`Accelerated`"}.items():
        for name, words, digits in (("energy", "energy", 0), ("masked_mse", "masked MSE", 4)):
            values = RUNS["step-rules"][rule][name]
            yield f"{label}: {words}", *(score(values, steps, digits) for steps in values)


@table("Recipe in `train/`", "Method", "Bits per character")
def text() -> Rows:
    for run in ("et-shakespeare", "et-shakespeare-masked"):
        for method in ("", *RUNS[run]["baselines"]):
            yield "" if method else _label(run), _label(method), score(of(run, method), "bits_per_char")


@table("", "MUTAG", "PROTEINS")
def graphs() -> Rows:
    sets = ("mutag", "proteins")
    for kind, label in {"et": "Energy Transformer", "gin": "`gin`"}.items():
        yield label, *(score(RUNS[f"{kind}-{name}"]["nested"]) for name in sets)
    yield "`majority`", *(score(_cells(f"et-{name}")[0]["baselines"]["majority"]) for name in sets)
    yield "Energy Transformer, published", "0.966"


@table("Data", "Model", "AUC", "Average precision", "Macro-F1")
def anomalies() -> Rows:
    labels = {"tolokers": "Tolokers", "amazon": "Amazon, 40% training"}
    for run, label in labels.items():
        for method in ("", "gcn", "mlp"):
            scores = (score(of(run, method), name) for name in ("auc", "average_precision", "macro_f1"))
            yield "" if method else label, _label(method), *scores
        if run == "tolokers":
            yield "", "GAT and GCN, published (Platonov et al., 2023)", "0.837, 0.836"


@table("Pooling", "Tiger", "Fox", "Elephant")
def bags() -> Rows:
    for method in ("", "mean", "max"):
        yield _label(method, "Hopfield"), *(score(of(run, method), "auc", 2) for run in ("tiger", "fox", "elephant"))
    yield "Hopfield, published", "0.913", "0.6405", "0.949"


@table("Patterns per unit", "0.10", "0.138", "0.20")
def capacity() -> Rows:
    yield "Overlap with the pattern", *(f"{overlap:.3f}" for overlap in RUNS["capacity"]["overlap"].values())


@table(
    "Write", "Accuracy", "With the memory frozen", "Effective rank of the slots", "A read's size against its token's"
)
def ait_control() -> Rows:
    labels = {"": "The default", "collapsing": "Trained, but the slots are not kept apart", "published": "As published"}
    for method, label in (labels | {"no_memory": "No memory"}).items():
        scores = of("ait-pairs", method)
        yield label, score(scores), score(scores, "frozen_accuracy"), *_memory(scores)


def _memory(scores: Mapping[str, float]) -> list[str]:
    return [score(scores, "slot_rank", 1), score(scores, "read_size", 2)]


_AIT_AND_VIT = {"ait": "AiT", "vit": "`vit`"}


@table("Model", "Three seeds", "Five further seeds", "Still writing in the test", "Effective rank", "A read's size")
def ait_triangle() -> Rows:
    labels = {"": "AiT", "-published": "AiT, published write", "-no-self-attention": "AiT, `no-self-attention`"}
    for name, label in labels.items():
        run, further = RUNS[f"ait-triangle{name}"], "" if name else score(of("ait-triangle-more"))
        yield label, score(run["test"]), further, score(run["study"]["writing"]), *_memory(run["study"]["memory"])
    yield "`vit`", score(of("ait-triangle", "vit")), score(of("ait-triangle-more", "vit"))
    yield from ((f"{label}, under Muon", score(of(f"{name}-triangle-muon"))) for name, label in _AIT_AND_VIT.items())
    yield "AiT-Base and ViT-Base, published", "0.9964, 0.9963"


@table("Model", "Parameters", "Accuracy under Muon (rate)", "Under AdamW (rate)", "After 300 steps on 4,000 images")
def ait_baselines() -> Rows:
    def best(sweep: str, name: str) -> tuple[str, str]:
        """Parameters and score, at the learning rate that validation prefers for the sweep's model or a baseline."""
        runs = RUNS[sweep]["runs"]
        validation = {key: run["baseline_validation"][name] if name else run["validation"] for key, run in runs.items()}
        run = runs[chosen := max(runs, key=lambda key: validation[key]["accuracy"])]
        costs, scores = (run["baseline_costs"][name], run["baselines"][name]) if name else (run, run["test"])
        return f"{costs['parameters']:,}", f"{score(scores)} ({chosen.partition('=')[2]})"

    for name in ("", "vit", "coordination", "perceiver", "set-transformer", "luna"):
        sweep, method = ("ait-coordination", "") if name == "coordination" else ("ait-cifar10", name)
        yield (
            _label(name, "AiT"),
            *best(f"{sweep}-muon", method),
            best(sweep, method)[1],
            score(of("ait-latents", name)),
        )
    yield "AiT-Base and ViT-Base, published", "", "", "0.8544, 0.8382"


@table("Examples", "200", "500")
def sorting() -> Rows:
    for model, method in {"abstractor": "", "transformer": "transformer"}.items():
        yield _label(model), score(RUNS["sort-curve"]["curve"][model]["200"]), score(of("sort", method))
    yield "`transformer`, five times the updates", "", score(of("sort-transformer-longer"))
    yield from (
        (f"`{model}`, after transfer", score(at["200"])) for model, at in RUNS["sort-transfer"]["curve"].items()
    )
    yield "Abstractor, published", "0.206", "0.993"
    yield "Transformer, published", "0", "0"


@table("Deviation of the noise", "0.1", "0.2", "0.4")
def sorting_noise() -> Rows:
    for kind in ("additive", "linear"):
        yield kind.title(), *(score(RUNS["sort"]["study"][f"{kind}_noise"], size) for size in ("0.1", "0.2", "0.4"))


@table("Examples", "200", "500", "2,015")
def order() -> Rows:
    return _curve("order-curve", {"Abstractor": ("0.607", "0.776", "0.919"), "PrediNet": ("0.517", "0.554", "0.696")})


@table("Examples", "200", "500", "1,400")
def set_game() -> Rows:
    return _curve("set-curve", {"Abstractor": ("", "0.727"), "PrediNet": ("", "0.627")})


@table("Model", "Whole answers", "Characters")
def mathematics() -> Rows:
    for method in ("", "transformer"):
        yield (
            _label(method, "`abstractor`"),
            *(score(of("math", method), n) for n in ("accuracy", "character_accuracy")),
        )


@table("`--model.steps`", "Order", "Sorting")
def further_steps() -> Rows:
    yield "1, as in the paper", score(RUNS["order-curve"]["curve"]["abstractor"]["500"]), score(of("sort"))
    yield "3", score(of("order-3-steps")), score(of("sort-3-steps"))


@table("Task", "Losses", "Test", "Compositional", "Published: test, compositional")
def auxiliary_losses() -> Rows:
    published = {
        "same-different": ("0.765, 0.760", "0.946, 0.861", "0.939, 0.923", ""),
        "rmts": ("0.501, 0.500", "0.544, 0.541", "0.501, 0.501", "0.914, 0.774"),
    }
    for task, figures in published.items():
        for losses, figure in zip(("none", "disentangle", "pipeline", "both"), figures, strict=True):
            run = RUNS[f"{task}-{losses}"]
            unfamiliar = score(run["study"]["unfamiliar_objects"], "compositional")
            yield _label(task) if losses == "none" else "", losses, score(run["test"]), unfamiliar, figure


@table("Input, and start", "Losses", "Half of the training pairs are the same", "0.7 of them are", "Its compositional")
def matching_steps() -> Rows:
    for label, losses, balanced, unbalanced in (
        ("The true attributes, for an MLP", "none", "attributes-balanced", "attributes"),
        ("One clean token for each object", "both", "tokens-balanced", "tokens"),
        ("Pixels", "both", "balanced", "both"),
        ("Pixels, from a model of `same-different`", "both", "transfer", ""),
        ("Pixels, from DINOv2", "none", "dinov2", "dinov2-unbalanced"),
        ("", "both", "", "dinov2-both"),
    ):
        tests = (score(of(f"rmts-{name}")) if name else "" for name in (balanced, unbalanced))
        unfamiliar = RUNS[f"rmts-{unbalanced}"]["study"]["unfamiliar_objects"] if unbalanced else {}
        yield label, losses, *tests, score(unfamiliar, "compositional")


@table("Model", "Test", "Compositional", "After layer or step", "Relation read", "Shape swapped", "Colour swapped")
def stages() -> Rows:
    labels = {"same-different-dinov2": "DINOv2", "same-different-et": "Energy Transformer"}
    for name, label in (labels | {"rmts-both": "The ViT of `rmts`"}).items():
        run = RUNS[name]
        found, first = run["analysis"], [label, score(run["test"])]
        first.append(score(run["study"]["unfamiliar_objects"], "compositional"))
        for at, layer in enumerate(found["layers"]):
            swaps = (found[feature][at]["swaps"] for feature in ("shape", "colour"))
            cells = (f"{score(one['donor'], digits=2)} ({score(one['companion'], digits=2)})" for one in swaps)
            yield *([""] * 3 if at else first), layer, score(found["probes"][at], digits=2), *cells


@table("Treatment", "Planted fault", "Pets", "Pets, cut along patches")
def doctor() -> Rows:
    defaults = ("doctor-planted", "doctor-pets", "doctor-patches-penalty")
    controls = [RUNS[name] for name in RUNS if name.startswith("doctor-pets-control")]
    yield "`base`", *(score(of(run, "base")) for run in defaults)
    yield "`control`", *(score(of(run, "control")) for run in defaults)
    yield "`control` at its two other rates", "", ", ".join(score(run["test"]) for run in controls)
    yield "The paper's penalty on â, alone", score(of("doctor-planted-weighted"))
    yield "Our penalty alone", *(score(of(f"doctor-{name}-penalty")) for name in ("planted", "pets", "patches"))
    yield "`swapped`: the swap alone", *(score(of(run, "swapped")) for run in defaults)
    yield "Our penalty and the swap", *(score(of(run)) for run in defaults[:2])
    yield "Trained without the fault", "", score(of("doctor-pets-untied"))


@table("CIFAR-10", "`base`", "`control`", "Treated")
def doctor_units() -> Rows:
    yield "Our ViT", *(score(of("doctor-cifar10", method)) for method in ("base", "control", ""))
    yield "ViT-Tiny, published", "0.8217", "0.8222", "0.8300"


@table("Background share, planted fault", "Layer 0", "Layer 1")
def background() -> Rows:
    for name, label in {
        "-base": "`base`",
        "-control": "`control`",
        "-penalty": "Our penalty alone",
        "": "Our penalty and the swap",
    }.items():
        found = RUNS[f"doctor-planted{name}"]["diagnosis"]
        pairs = zip(found["background_share_held_out"], found["background_share_held_out_std"], strict=True)
        yield label, *(f"{mean:.2f} ± {spread:.2f}" for mean, spread in pairs)


_PUZZLES = {"rrn": "`rrn-valid`", "diabolical": "Diabolical", "top95": "`top95`", "hardest": "Forum hardest"}
_SEARCHES = {
    "descent": "One descent",
    "restarts": "`Restarts`",
    "basin-hopping": "`BasinHopping`",
    "parallel-tempering": "`ParallelTempering`",
    "douglas-rachford": "`DouglasRachford`",
}


@table("Most evaluations", *_PUZZLES.values())
def sudoku_search() -> Rows:
    def row(run: str, budget: str, digits: int = 3) -> list[str]:
        return [score(of(run), f"douglas-rachford_{name}_{budget}", digits) for name in _PUZZLES]

    yield 4, *row("sudoku-4", "4")
    yield from ((f"{most:,}", *row("sudoku-search", str(most))) for most in (128, 512, 2048, 8192, 65_536))
    yield "Mean evaluations spent", *row("sudoku-search", "evaluations", 0)
    yield "`forced_cells`", *(score(of("sudoku-search", "forced_cells"), name) for name in _PUZZLES)


@table("Within 2,048 evaluations", "Diabolical", "`top95`")
def sudoku_methods() -> Rows:
    for method, label in _SEARCHES.items():
        yield label, *(score(of("sudoku-methods"), f"{method}_{name}_2048") for name in ("diabolical", "top95"))


@table("After steps", "2", "16", "32", "64", "128", "256", "1,024")
def sudoku_by_steps() -> Rows:
    for name, label in {"easy": "Easy", **{name: _PUZZLES[name] for name in ("rrn", "diabolical", "top95")}}.items():
        yield label, *(score(of("sudoku"), f"{name}_after_{steps}", 2) for steps in (2, 16, 32, 64, 128, 256, 1024))


@table("Within 2,048 evaluations", "`rrn-valid`")
def sudoku_et() -> Rows:
    for method in ("descent", "restarts", "douglas-rachford"):
        yield _SEARCHES[method], score(of("sudoku-et"), f"{method}_rrn_2048")
    yield "`forced_cells`", score(of("sudoku-et", "forced_cells"), "rrn")
    yield "AKOrN from one start, published", "0.517"
    yield "Energy Transformer, trained on RRN puzzles, published", "0"


_TRIALS = {
    "classify-triangle": ("`classify`", "Triangle", "accuracy"),
    "classify-cifar10": ("", "CIFAR-10", "accuracy"),
    "sort-of-clevr": ("`sort-of-clevr`", "2,000 steps", "accuracy"),
    "math": ("`math`", "600 steps", "accuracy"),
    "same-different": ("`same-different`", "", "accuracy"),
    "rmts": ("`rmts`", "", "accuracy"),
    "et-graphs": ("`et-graphs`", "NCI1; 768 steps of AdamW, 600 of Muon", "accuracy"),
    "et-anomaly": ("`et-anomaly`", "Amazon", "auc"),
    "et-equilibrium": ("`et-equilibrium`", "Fashion-MNIST", "masked_mse"),
    "et-equilibrium-cifar10": ("", "CIFAR-10", "masked_mse"),
    "hopfield-mil": ("`hopfield-mil`", "Tiger", "auc"),
    "sudoku": ("`sudoku`", "", "solved"),
    "order": ("`order`", "500 examples", "accuracy"),
    "set": ("`set`", "500 examples", "accuracy"),
    "sort": ("`sort`", "200 examples", "accuracy"),
}
_REPORTED_TRIALS = {
    "classify-triangle-adamw": "ait-triangle",
    "classify-triangle-muon": "ait-triangle-muon",
    "rmts-adamw": "rmts-both",
    "et-anomaly-adamw": "amazon",
    "et-equilibrium-adamw": "et-equilibrium-seed-0",
}
"""The trials that are runs of other tables too."""


@table("Task", "Trial", "Score", "AdamW", "Muon")
def optimisers() -> Rows:
    for trial, (task, words, name) in _TRIALS.items():
        keys = (f"{trial}-{optimiser}" for optimiser in ("adamw", "muon"))
        runs = (RUNS[_REPORTED_TRIALS.get(key, f"trial-{key}")] for key in keys)
        yield task, words, f"`{name}`", *(score(run["validation"], name, 4 if "mse" in name else 3) for run in runs)

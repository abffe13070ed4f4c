"""The figures of a diagnosis."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from energy_models import plot
from energy_models.data import Subset, take
from energy_models.nn import ImageClassifier
from energy_models.plot._axes import captioned, literal
from energy_models.plot._images import as_colours
from energy_models.tasks.doctor.confidence import over
from energy_models.tasks.doctor.diagnosis import Diagnosis, measures
from energy_models.tasks.images import as_images
from energy_models.tasks.panels import by_layer

_CLASSES, _EACH, _RULES = 10, 5, 40


def of_diagnosis(
    model: ImageClassifier, diagnosis: Diagnosis, scores: Mapping[str, np.ndarray], classes: Sequence[str], unit: str
) -> dict[str, Figure]:
    """The first model's pictures, and `scores` by layer. `unit` is what a layer is called."""
    figures = _pictures(model, diagnosis, classes, unit)

    def add(name: str, caption: str, label: str, lines: Mapping[str, str]) -> None:
        figures[name] = captioned(caption, 8, 3.2)
        series = {text: scores[key] for text, key in lines.items()}
        by_layer(figures[name].add_subplot(), np.arange(model.depth) + 1, series, unit, label)

    if "background_share" in scores:
        add(
            "background",
            "Does it look at the background? Of the attention that helps the true class, the share that goes to "
            "patches outside the masks. A model that ignores the background stays well below its share of the image.",
            "share on the background",
            {"attention that helps": "background_share", "the image's patches": "background_area"},
        )
    figures["rules"] = _rules(diagnosis.rules[-1, :_RULES], classes[:_RULES], unit)
    add(
        "off_rule",
        "Do the wrong units fire? Of the hidden units' push towards the true class, the share from outside that "
        "class's rule. The rules come from the most confident images, so theirs is low by construction.",
        "share outside the rule",
        {"least confident": "off_rule_share_least_confident", "most confident": "off_rule_share_most_confident"},
    )
    add(
        "oracle",
        f"Would the right units help? The least certain quarter of the test images, when one {unit} may use only one "
        "class's rule. The true class's rule gives the answer away, so this is no accuracy that training can reach. "
        "Where a wrong class's rule does as well, the rules say nothing about classes.",
        "accuracy",
        {
            "true class's rule": "oracle_true_rule",
            "a wrong class's rule": "oracle_wrong_rule",
            "unchanged": "oracle_unchanged",
        },
    )
    return figures


def _pictures(model: ImageClassifier, diagnosis: Diagnosis, classes: Sequence[str], unit: str) -> dict[str, Figure]:
    ranking = diagnosis.ranking
    ends = [[np.resize(places, _EACH) for places in ranking.extremes(most=most)[:_CLASSES]] for most in (True, False)]
    source = Subset(ranking.source, np.ravel(ends))
    images = np.asarray(as_images(take(source, np.arange(len(source)))))
    if images.shape[2] == 1 or images.shape[3] not in (1, 3):
        return {}
    names = [classes[ranking.labels[places[0]]] for places in ends[0]]

    def grid(caption: str, pixels: np.ndarray) -> Figure:
        figure = captioned(caption, 10, 0.6 + 0.8 * len(names))
        halves = pixels.reshape(2, len(names), _EACH, *pixels.shape[1:])
        for half, title, ax in zip(halves, ("most confident", "least confident"), figure.subplots(1, 2), strict=True):
            plot.image_grid(half, rows=names, ax=ax).set(title=title)
        return figure

    some = f", for the first {_CLASSES} classes" * (len(classes) > _CLASSES)
    figures = {
        "confidence": grid(f"The training images whose true class gets the most and least probability{some}.", images)
    }
    attention = over(measures, model, source)[1].get("attention")
    if attention is not None:
        size, weights = model.patch_size, attention[:, -1, -model.patches :]
        weights = (weights / np.maximum(weights.max(1, keepdims=True), 1e-30)).reshape(
            len(images), -1, images.shape[2] // size
        )
        heat = colormaps["viridis"](weights.repeat(size, 1).repeat(size, 2))[..., :3]
        caption = (
            f"Where the last {unit} looks in the same images, counting only the attention that raises the true class's "
            "score. Yellow is an image's most attended patch, and dark blue gets none."
        )
        figures["attention"] = grid(
            caption, 0.6 * heat + 0.4 * as_colours("images", images, leading="B ").mean(-1, keepdims=True)
        )
    return figures


def _rules(rules: np.ndarray, classes: Sequence[str], unit: str) -> Figure:
    caption = (
        f"Each class's rule: in black, the hidden units of the last {unit} that its most confident images use. "
        "Units are sorted by the classes that use them."
    )
    figure = captioned(caption, 9, 1 + 0.22 * len(rules))
    ax = figure.add_subplot()
    ax.imshow(rules[:, np.lexsort(~rules[::-1])], cmap="Greys", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.set_yticks(range(len(rules)), map(literal, classes))
    ax.set(xlabel="hidden unit")
    return figure

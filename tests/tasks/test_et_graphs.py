import csv
import dataclasses
import io
import types

import jax
import numpy as np
import pytest
from sklearn import metrics

import energy_models as em
from energy_models.data import Graph, Graphs, Network
from energy_models.data.graphs.generated import generated_graphs, generated_network
from energy_models.data.in_memory import as_dataset
from energy_models.problems import scores
from energy_models.reports.tables import csv_text
from energy_models.tasks import AnomalySettings, ETAnomaly, ETGraphs, GraphSettings
from energy_models.tasks.models import graph_features as features
from energy_models.training.device_batches import Feeder
from energy_models.training.folds import stratified_split

SIZES = {"dim": 16, "heads": 2, "head_dim": 8, "memories": 16, "blocks": 1}


def test_scores_equal_scikit_learns(rng):
    values, labels = rng.integers(0, 6, 80) / 5, (rng.random(80) < 0.3).astype(int)
    assert scores.average_precision(values, labels) == pytest.approx(metrics.average_precision_score(labels, values))
    assert scores.macro_f1(values > 0.5, labels) == pytest.approx(
        metrics.f1_score(labels, values > 0.5, average="macro")
    )


@pytest.mark.slow
def test_cross_validates_beside_its_baselines(tmp_path):
    task = ETGraphs(
        steps=60,
        batch_size=16,
        folds=3,
        walks=2,
        optimizer=em.AdamW(learning_rate=0.01),
        model=GraphSettings(**SIZES, noise=0.02, eigenvectors=4),
    )
    run = em.fit(task, out=tmp_path / "run")
    results = run.results
    assert min(results["test"]["accuracy"], results["baselines"]["gin"]["accuracy"]) > 0.9
    assert results["baselines"]["majority"]["accuracy"] == 0.5
    assert results["descent"] == {"examples": 300, "rose": 0, "worst_rise": 0.0, "stalled": 0, "promised": True}
    assert {path.stem for path in run.path.glob("figures/*.png")} == {"energy", "node_energy", "training"}

    source, test = generated_graphs().splits["train"], task.split(generated_graphs())[0].test.indices
    graphs = em.data.pack_graphs([task.prepare(source[index]) for index in test], positions=4)
    logits = jax.jit(lambda model: model(graphs)[0])(em.load(run.path).model)
    assert np.mean(logits.argmax(-1) == source.labels[test]) == pytest.approx(results["folds"][0]["accuracy"])
    each = [fold["accuracy"] for fold in results["validation_folds"]]
    assert (len(each), np.mean(each)) == (3, pytest.approx(results["validation"]["accuracy"]))


def test_folds_share_no_graph_and_scale_by_their_training_graphs(rng):
    graphs = [Graph.from_edges(np.full((2, 1), number), [0], [1]) for number in range(20)]
    for fold in ETGraphs(folds=5).split(as_dataset(Graphs(graphs, np.arange(20) % 2))):
        assert sorted(np.concatenate([part.indices for part in (fold.train, fold.validation, fold.test)])) == [
            *range(20)
        ]
        assert fold.inputs["mean"][0] == pytest.approx(np.arcsinh(fold.train.indices).mean())


def test_packs_are_dealt_to_devices_and_come_back_in_order():
    task, data = ETGraphs(batch_size=7), generated_graphs()
    fold = task.split(data)[0]
    devices = types.SimpleNamespace(replicas=3, local_rows=np.arange, put_batch=lambda by_fold, _: by_fold[0])
    feeder = Feeder(task, task.describe(data, fold), devices)
    batch, places = feeder.scoring([fold.test])(22)
    assert feeder.in_order(places).tolist() == [*range(22, 31)]
    assert feeder.in_order(batch["graph_mask"]).tolist() == [True] * 8 + [False]
    assert feeder.in_order(batch["label"])[:8].tolist() == [fold.test[i]["label"] for i in range(22, 30)]
    assert feeder.training([fold.train])(0)["graph_mask"].sum(1).tolist() == [3, 2, 2]


def test_another_files_columns_are_matched_by_name():
    source = Graphs([Graph.from_edges([[5, 1, 0], [6, 0, 1]], [0], [1])], [0], ["size", "label=b", "label=c"])
    facts = {"node_columns": ["label=a", "label=b", "size"], "edge_columns": []}
    assert features.aligned([source[0]], source, facts)[0].nodes.tolist() == [[0, 1, 5], [0, 0, 6]]
    for column in ("age", "size=5", "label"):
        with pytest.raises(em.InputError, match=f"lacks the node features {column}"):
            features.aligned([source[0]], source, {**facts, "node_columns": [column]})


@pytest.mark.slow
def test_finds_anomalies_that_only_their_neighbours_give_away(tmp_path):
    network = generated_network(2400).splits["train"]  # with half as many, some splits have too few anomalies
    labels = np.where(np.arange(2400) < 5, -1, network.labels)
    network = dataclasses.replace(network, labels=labels, names=["=1+1", "-3", *map(str, range(2, 2400))])
    run = em.fit(
        ETAnomaly(
            steps=60, seeds=2, optimizer=em.AdamW(learning_rate=0.03), model=AnomalySettings(**SIZES, dropout=0.0)
        ),
        network,
        out=tmp_path / "run",
    )
    results = run.results
    assert results["test"]["auc"] > 0.9 > 0.65 > results["baselines"]["mlp"]["auc"]
    assert results["baselines"]["gcn"]["auc"] > 0.9
    assert results["descent"] == {"examples": 2, "rose": 0, "worst_rise": 0.0, "stalled": 0, "promised": True}

    rows = list(csv.DictReader(io.StringIO((run.path / "node_scores.csv").read_text())))
    assert [(row["node"], row["label"], row["part_1"]) for row in rows[:2]] == [("'=1+1", "", ""), ("-3", "", "")]
    for row in rows:
        unseen = [float(row[f"score_{k}"]) for k in (1, 2) if row[f"part_{k}"] in ("test", "")]
        assert float(row["score"]) == pytest.approx(np.mean(unseen), rel=1e-4) if unseen else row["score"] == ""
    test = np.array([(row["score_2"], row["label"]) for row in rows if row["part_2"] == "test"], float)
    assert scores.roc_auc(*test.T) == pytest.approx(results["folds"][1]["auc"], abs=1e-3)


def test_training_sees_no_held_out_label_and_the_threshold_no_test_label(rng):
    labels = np.arange(60) % 3 - 1
    own = np.stack([np.arange(60) < 40, np.zeros(60, bool), np.arange(60) >= 40])[None]
    network = Network(Graph.from_edges(np.arange(60), [0], [1]), labels, splits=own)
    (fold,) = ETAnomaly().split(as_dataset(network))
    train, validation, test = (source[0]["label"] >= 0 for source in (fold.train, fold.validation, fold.test))
    np.testing.assert_array_equal(train + 1 * validation + test, labels >= 0)
    np.testing.assert_array_equal(test, own[0, 2] & (labels >= 0))
    np.testing.assert_array_equal(fold.test[0]["calibration"] >= 0, validation)
    assert "calibration" not in fold.train[0]

    values = {"logit": [[1.0, 2.0, -1.0, 0.0]], "label": [[-1, -1, 0, 1]], "calibration": [[0, 1, -1, -1]]}
    assert ETAnomaly().summarise({name: np.array(v) for name, v in values.items()})["macro_f1"] == pytest.approx(1 / 3)


def test_an_anomaly_batch_is_the_whole_graph():
    with pytest.raises(em.InputError, match="batch_size must be 1"):
        ETAnomaly(batch_size=2)


def test_one_percent_still_trains_on_an_anomaly():
    masks = stratified_split((np.arange(1000) < 30).astype(int), 0.01, (0,))
    assert masks[:, :30].sum(1).tolist() == [1, 9, 20]
    assert masks.sum(1).tolist() == [11, 329, 660]


def test_no_cell_is_a_formula():
    cells = ["=a", "+1", "-2+3", "@b", " =c", "\tx", "-2.5", 'say "x", y']
    rows = list(csv.reader(io.StringIO(csv_text({"=head": cells}))))
    assert [row[0] for row in rows] == ["'=head", *(f"'{cell}" for cell in cells[:6]), *cells[6:]]

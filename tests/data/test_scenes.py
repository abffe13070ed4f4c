import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import energy_models as em
from energy_models.analysis._counterfactuals import counterfactuals
from energy_models.data.scenes import COLOURS, FEATURES, relations, shape_masks


@st.composite
def layouts(draw):
    patch, span = draw(st.sampled_from([(7, 1), (4, 2), (14, 2), (16, 2), (32, 1)]))
    columns = draw(st.integers(2 * span, 7))
    sizes = {"image_size": columns * patch, "patch_size": patch, "span": span}
    return {"pairs": draw(st.sampled_from([1, 2])), **sizes, "compositional": draw(st.booleans()), "count": 96}


def label_of(objects):
    same = [tuple(objects[k]) == tuple(objects[k + 1]) for k in range(0, len(objects), 2)]
    return int(same[0] if len(same) == 1 else same[0] == same[1])


@settings(max_examples=12)
@given(layouts())
def test_scenes_are_balanced_and_show_what_they_say(layout):
    source = em.data.open_scenes(**layout).splits["train"]
    batch, patch = source.take(np.arange(96)), layout["patch_size"]
    assert set(collections.Counter(map(tuple, relations(source.objects))).values()) == {96 // 2 ** layout["pairs"]}
    kinds = collections.Counter(map(tuple, source.objects[:, 0] != source.objects[:, 1]))
    assert sorted(kinds.values()) == [16, 16, 16, 48]
    for image, owners, shapes, colours, patches, label in zip(
        *(batch[name] for name in ("image", "owners", "shape", "colour", "patches", "label")), strict=True
    ):
        assert label == label_of(np.stack([shapes, colours], 1))
        assert len(np.unique(patches)) == patches.size
        assert ((image == 1).all(-1) == (owners == 0)).all()
        for number, own in enumerate(patches):
            rows, columns = np.nonzero(owners == number + 1)
            assert set(rows // patch * (len(image) // patch) + columns // patch) == set(own)
            drawn = owners[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] == number + 1
            assert np.array_equal(drawn, shape_masks(len(drawn))[shapes[number]])
            assert np.abs(255 * image[rows, columns].mean(0) - COLOURS[colours[number]]).max() < 20
    assert np.array_equal(source[5]["image"], batch["image"][5])


@pytest.mark.parametrize("pairs", [1, 2])
def test_held_out_objects_are_never_trained_on(pairs):
    splits = em.data.open_scenes(pairs, compositional=True).splits
    objects = {name: set(map(tuple, source.objects.reshape(-1, 2))) for name, source in splits.items()}
    assert [len(found) for found in objects.values()] == [32, 32, 32, 224, 64, 64, 16]
    assert len(set().union(*objects.values())) == 400
    assert [len(set(feature)) for feature in zip(*objects["train"], strict=True)] == [16, 16]
    assert not set(splits["train"].seeds) & set(splits["test"].seeds)


@pytest.mark.parametrize("pairs", [1, 2])
def test_only_training_has_the_share_of_same_pairs_that_is_asked_for(pairs):
    splits = em.data.open_scenes(pairs, count=1000, same_share=0.7).splits
    train = relations(splits["train"].objects)
    assert train.mean(0) == pytest.approx(0.7, abs=0.005)
    assert train.all(1).mean() == pytest.approx(0.7**pairs, abs=0.005)  # the pairs are independent
    assert {relations(source.objects).mean() for name, source in splits.items() if name != "train"} == {0.5}


@pytest.mark.parametrize("share", [0, 1, -0.5, 1e-9, float("nan")])
def test_a_share_that_leaves_one_kind_of_pair_is_refused(share):
    with pytest.raises(em.InputError, match="same_share"):
        em.data.open_scenes(same_share=share)


@pytest.mark.parametrize("side", [6, 7, 11, 21, 24])
def test_the_shapes_differ(side):
    assert len(np.unique(shape_masks(side), axis=0)) == 20


@pytest.mark.slow
@settings(max_examples=12)
@given(layouts(), st.sampled_from(FEATURES), st.integers(0, 99))
def test_a_counterfactual_label_is_that_of_the_edited_scene(layout, feature, seed):
    like, f, rows = em.data.open_scenes(**layout).splits["test"], FEATURES.index(feature), np.arange(40)
    drawn = counterfactuals(like, feature, 40, np.random.default_rng(seed))
    edited = drawn.base.objects.copy()
    edited[rows, drawn.edited, f] = drawn.source.objects[rows, drawn.donor, f]
    assert [label_of(objects) for objects in edited] == drawn.target.tolist()
    assert [label_of(objects) for objects in drawn.base.objects] == (1 - drawn.target).tolist()
    assert np.array_equal(relations(edited)[rows, drawn.edited // 2], drawn.to_same)
    assert drawn.to_same.mean() == drawn.target.mean() == 0.5
    assert set(map(tuple, drawn.base.objects.reshape(-1, 2))) <= set(map(tuple, like.objects.reshape(-1, 2)))
    if layout["pairs"] == 1:  # neither the source's decision nor its whole object gives the target
        assert [label_of(objects) for objects in drawn.source.objects] == (1 - drawn.target).tolist()
        assert (drawn.source.objects[:, 0, 1 - f] != drawn.base.objects[:, 1, 1 - f]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 50}, "must divide"),
        ({"patch_size": 4, "span": 1}, "too small"),
        ({"image_size": 48}, "no room"),
        ({"count": 10}, "multiple of 4"),
    ],
)
def test_impossible_scenes_are_refused(options, message):
    with pytest.raises(em.InputError, match=message):
        em.data.open_scenes(**options)

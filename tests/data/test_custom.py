import random
from dataclasses import dataclass, replace

import pytest
import torch

from olmo_resume.checkpoint import upgrade
from olmo_resume.config.sections import CollateConfig, CustomDatasetConfig, DataConfig
from olmo_resume.data.dataset import index_data
from olmo_resume.data.identity import differences
from olmo_resume.errors import DataError, UserError
from tests.data.helpers import PAD, dataset, model


def listed(items):
    return items


@dataclass
class Item:
    input_ids: torch.Tensor


class Restless(list):
    def __getitem__(self, index):
        return [random.randrange(1000) for _ in range(4)]

    def __len__(self):
        return 3


def backwards(items):
    ids = torch.tensor([item["input_ids"][::-1] for item in items])
    return {"input_ids": ids, "label_mask": ids != 3}


def custom(items, name=f"{__name__}.listed", **settings):
    return CustomDatasetConfig(name=name, args={"items": items}, **settings)


@pytest.mark.parametrize("kind", [list, torch.tensor, lambda ids: Item(torch.tensor(ids))])
@pytest.mark.parametrize(("side", "row"), [("right", [5, 6, PAD, PAD]), ("left", [PAD, PAD, 5, 6])])
def test_items_are_padded_to_the_sequence_length(kind, side, row):
    config = custom([kind([2, 3, 4, 5]), kind([5, 6])], "listed", module=__name__)
    data = dataset(length=4, custom_dataset=config, pad_direction=side)
    assert len(data) == 2 and data.read([1, 0]).input_ids.tolist() == [row, [2, 3, 4, 5]]
    assert data.sources([0, 1]) == {f"{__name__}.listed": 2}


def test_padding_is_no_target_and_a_run_that_trained_on_it_is_told_so():
    config = DataConfig(custom_dataset=custom([[2, 3, PAD, 5], [5, 6]]))
    labels = dataset(length=4, custom_dataset=config.custom_dataset).read([0, 1]).labels
    assert labels.tolist() == [[3, PAD, 5, -100], [6, -100, -100, -100]]

    now = index_data(config, model(4))
    before = replace(now, bare_padding=False)
    assert upgrade.drift_of_padding(before, now)
    assert not upgrade.drift_of_padding(now, now)
    full = index_data(DataConfig(custom_dataset=custom([[2, 3, 4, 5]])), model(4))
    assert not upgrade.drift_of_padding(before, full)


def test_collate_config_names_the_fields():
    item = {"t": [5, 6, 7], "l": [1, 0, 1], "a": [1, 1, 1], "b": torch.eye(3), "d": [1, 2]}
    names = CollateConfig(
        input_id_field="t",
        label_mask_field="l",
        attention_mask_field="a",
        attention_bias_field="b",
        doc_lens_field="d",
        instance_mask_field="k",
    )
    items = [item | {"k": True}, item | {"k": False}]
    data = dataset(length=4, custom_dataset=custom(items, collate_config=names))
    batch, blank = data.read([0, 1]), data.blank(2)
    assert batch.labels.tolist() == [[-100, 7, -100, -100], [-100] * 4]
    assert batch.attention_mask[0].tolist() == [True, True, True, False]
    assert batch.attention_bias[0, 0, 1].tolist() == [0, 1, 0, -torch.inf]
    assert batch.doc_lens[0].tolist() == [1, 2, 1]
    assert blank.attention_bias.shape == batch.attention_bias.shape == (2, 1, 4, 4)


def test_collate_fn_replaces_the_collator():
    data = dataset(length=4, custom_dataset=custom([[2, 3, 4, 5]], collate_fn="backwards"))
    assert data.read([0]).labels.tolist() == [[4, -100, 2, -100]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (custom([], "absent.Class"), "cannot import Class from absent"),
        (custom([], "Class"), "needs a module"),
        (custom([]), "is empty"),
        (custom(7), "TypeError: object of type 'int' has no len"),
        (custom([[2] * 9]), "Instance 0 .* 1 to 8"),
        (custom([[0.5]]), "integer token ids"),
        (custom([[2], [1000]]), "Instance 1 .* token id 1000"),
        (custom([{"tokens": [2]}]), "input_id_field"),
        (custom([[2]], collate_config=CollateConfig(label_mask_field="m")), "has no `m`"),
    ],
)
def test_mistakes_are_found_at_start(config, message):
    with pytest.raises(UserError, match=message):
        index_data(DataConfig(custom_dataset=config), model())


def test_a_dataset_that_is_not_a_function_of_the_index_is_refused():
    config = CustomDatasetConfig(name=f"{__name__}.Restless")
    with pytest.raises(DataError, match="no resume could be exact"):
        index_data(DataConfig(custom_dataset=config), model())


def test_a_changed_custom_dataset_is_noticed():
    old, same, other, longer = (
        index_data(DataConfig(custom_dataset=custom(items)), model())
        for items in ([[2], [3]], [[2], [3]], [[3], [2]], [[2], [3], [4]])
    )
    assert differences(old, same) == []
    assert "other instances" in differences(old, other)[0]
    assert "held 2 instances and holds 3" in differences(old, longer)[0]

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

from petreid import Study, load_model
from petreid.batches.transforms import View
from petreid.config.presets import apply_preset
from petreid.sweep.options import Options
from petreid.training.whitening import select_emphasis
from tests import harness

JOINED = {"method": "joined", "join.backbones": "resnet18.a1_in1k"}


def test_joined_pools_the_class_token_and_mean_patch_over_consecutive_blocks(pets):
    method, outputs = harness.make_test_method(pets, JOINED), []
    vit = method.context.feature_caches["backbone"].encoder
    hooks = [block.register_forward_hook(lambda *call: outputs.append(call[-1][0])) for block in vit.network.blocks]
    vit.forward_features(method.context.renderer.render_views([View(0)]))
    for hook in hooks:
        hook.remove()
    tokens = [vit.network.norm(output) for output in outputs]
    expected = [
        normalize(sum(normalize(pool(tokens[block]), dim=0) for block in run), dim=0)
        for run in ((6, 7, 8), (9, 10, 11))
        for pool in (lambda sequence: sequence[0], lambda sequence: sequence[1:].mean(0))
    ]
    vit_stream, cnn_stream = method.collect_features(method.head.extract_streams, [View(0)])
    torch.testing.assert_close(vit_stream[0], torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert cnn_stream.shape == (1, 2 * 512)


def test_model_key_depends_on_embed_mirror(pets, tmp_path):
    trials = [
        harness.run_test_trial(pets, tmp_path, {"method": "zero_shot", "embed.mirror": mirror})
        for mirror in (False, True)
    ]
    assert len({load_model(trial.path).key for trial in trials}) == 2


@pytest.mark.parametrize(("rank", "is_positive"), [(6, True), (128, False)])
def test_select_emphasis_is_positive_only_for_a_low_rank_between_class_scatter(rank, is_positive):
    rng, labels = np.random.default_rng(0), np.arange(24).repeat(6)
    class_means = rng.normal(size=(24, rank)) @ np.eye(rank, 128) * (128 / rank) ** 0.5
    features = torch.tensor(class_means[labels] + 2 * rng.normal(size=(len(labels), 128))).float()
    table = pd.DataFrame({"identity": labels, "digest": range(len(labels)), "source": "s", "group": None, "day": None})
    context = SimpleNamespace(
        class_count=24,
        table=table,
        training_rows=list(table.index),
        training_labels=labels,
        recipe=SimpleNamespace(settings=apply_preset("fast", {})),
    )
    assert (select_emphasis([features], torch.tensor(labels), context) > 0) == is_positive


def test_trial_id_depends_on_training_groups_only_with_auto_emphasis(pets):
    table = harness.plan_test_trial(pets).table[["path", "identity", "split"]]
    grouped = table.assign(group=table["identity"].where((table["split"] == "train") & (table.index % 2 == 0)))

    def compute_trial_ids(emphasis):
        changes = {"method": "joined", "whitening.emphasis": emphasis}
        return {harness.plan_test_trial(data, changes).job.trial for data in (table, grouped)}

    assert (len(compute_trial_ids("auto")), len(compute_trial_ids(1))) == (2, 1)


def test_whitening_settings_do_not_change_the_whitened_baseline():
    options = Options(preset="fast", settings={"whitening.power": 1.4})
    assert [settings.whitening.power for settings in Study("s").build_settings(options)] == [1.4]
    assert {settings.whitening.power for settings in Study("s").build_baseline_settings(options)} == {0.5}


def test_joined_improves_on_whitened_on_real_lions(real_data, tmp_path):
    def compute_val_map(changes):
        trial = harness.run_test_trial(real_data / "Lion_Data_Zero", tmp_path, {"image_size": 96} | changes)
        return trial.read_record().metrics["val_map"]

    whitened = compute_val_map({"method": "whitened"})
    assert compute_val_map({"method": "joined"}) > whitened + 0.02 > compute_val_map({"method": "zero_shot"}) + 0.04

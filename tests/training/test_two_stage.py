import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import scipy.stats
import torch
from torch.nn.functional import interpolate

from petreid import InputError, load_model
from petreid.batches.transforms import View
from petreid.console import console
from petreid.models.clip_text import TextEncoder
from petreid.training import trainer
from petreid.training.checkpoint import TrainingState
from tests import harness

FULL_CLIP = {"clip": "vit_base_patch32_clip_quickgelu_224.openai"}
INDIVAID = {"method": "indivaid"}


@torch.no_grad()
def compute_text_features(method):
    """Return the text feature of each training animal, as stage 2 uses it."""
    return method.descriptions.pool_descriptions(method.descriptions.prepare_inputs([], tuned=True))


def test_clip_zero_shot_matches_indivaids_preprocessing_and_readout(pets, shallow_clip):
    method = harness.make_test_method(pets, shallow_clip | {"method": "clip_zs", "image_size": 256})
    method.fit_closed_form()
    stored = safetensors.torch.load_file(f"{shallow_clip['clip']}/model.safetensors")
    network = method.context.feature_caches["backbone"].encoder.network
    positions = stored["visual.positional_embedding"][1:].view(1, 7, 7, -1).permute(0, 3, 1, 2)
    torch.testing.assert_close(
        network.pos_embed[0, 1:], interpolate(positions, (8, 4), mode="bilinear").flatten(2)[0].T
    )

    image = method.context.renderer.render_views([View(0)])
    assert image.shape == (1, 3, 256, 128)
    token = network.forward_features((image - 0.5) / 0.5)[0, 0]
    joined = torch.cat([token, token @ stored["visual.proj"]])
    np.testing.assert_allclose(method.embed_rows([0])[0], joined / joined.norm(), atol=1e-5)


@pytest.mark.parametrize("name", ["indivaid", "clip_reid"])
def test_stage_1_aligns_images_with_their_animals_descriptions(pets, name):
    changes = {"method": name, "image_size": 128, "prompt.epochs": 18, "prompt.batch": 14, "prompt.lr": 2e-3}
    method = harness.make_test_method(pets, FULL_CLIP | changes)
    method.fit_closed_form()
    epochs = trainer.run_epochs(trainer.create_training_state(method))
    assert all(next(epochs).frozen for _ in range(18))
    images = method.descriptions.fetch_image_features([View(row) for row in method.context.training_rows])
    predicted_labels = (images @ compute_text_features(method).T).argmax(1).numpy()
    accuracy = (predicted_labels == method.context.training_labels).mean()
    assert accuracy > 0.5  # Chance is 1/7. The bound is low because 28 photos are a noisy sample.


def test_each_stage_updates_only_its_submodules(pets, shallow_clip):
    method = harness.make_test_method(pets, shallow_clip | INDIVAID | {"prompt.epochs": 1, "train.epochs": 1})
    method.fit_closed_form()
    prefixes = ("descriptions.generator.words", "descriptions.generator.meta_net", "descriptions.pooling")
    prefixes += ("backbone", "head", "classifiers")
    updated, before = [], {name: parameter.detach().clone() for name, parameter in method.named_parameters()}
    for _ in trainer.run_epochs(trainer.create_training_state(method)):
        after = {name: parameter.detach().clone() for name, parameter in method.named_parameters()}
        changed = [name for name in after if not after[name].equal(before[name])]
        updated.append({prefix for prefix in prefixes for name in changed if name.startswith(prefix)})
        before = after
    assert updated == [set(prefixes[:2]), set(prefixes[2:])]


@pytest.mark.parametrize(("name", "prompt_count"), [("indivaid", 28), ("clip_reid", 7), ("clip_ft", 0)])
def test_stage_2_encodes_each_prompt_once(pets, shallow_clip, monkeypatch, name, prompt_count):
    method = harness.make_test_method(pets, shallow_clip | {"method": name})
    forward, batch_sizes = TextEncoder.forward, []
    monkeypatch.setattr(
        TextEncoder, "forward", lambda *call: batch_sizes.append(len(call[1]) * method.tuned) or forward(*call)
    )
    method.fit_closed_form()
    is_frozen = [epoch.frozen for epoch in trainer.run_epochs(trainer.create_training_state(method))]
    assert is_frozen == [True, True] * bool(prompt_count) + [False, False]
    assert sum(batch_sizes) == prompt_count


def test_stage_2_loss_matches_equation_11_with_the_terms_of_table_3(pets, shallow_clip):
    method = harness.make_test_method(pets, shallow_clip | INDIVAID | {"stage2.i2t": 2, "stage2.t2i": 3})
    method.fit_closed_form()
    batch = method.start_epoch(2)[0]
    losses = {name: loss.item() for name, loss in method.losses(batch).items()}
    weighted = 0.25 * losses["identity"] + losses["triplet"] + losses["i2tce"] + 2 * losses["i2t"] + 3 * losses["t2i"]
    assert losses["total"] == pytest.approx(weighted)
    assert losses["identity"] == pytest.approx(2 * np.log(7), rel=0.02)  # Two classifiers with uniform outputs.

    texts, expected_terms = compute_text_features(method).double(), []
    for image, label in zip(method.descriptions.fetch_image_features(batch.views).double(), batch.labels, strict=True):
        probabilities = (texts @ image).exp() / (texts @ image).exp().sum()
        expected_terms.append(-sum((0.9 * (k == label) + 0.1 / 7) * probabilities[k].log() for k in range(7)))
    assert losses["i2tce"] == pytest.approx(np.mean(expected_terms), rel=1e-3)


def test_rate_follows_the_published_schedules(pets, shallow_clip):
    changes = {"prompt.epochs": 40, "prompt.warmup_epochs": 5, "prompt.lr": 3.5e-4, "train.backbone_lr": 5e-6}
    method = harness.make_test_method(
        pets, shallow_clip | INDIVAID | changes | {"stage2.warmup_epochs": 10, "train.epochs": 60}
    )
    assert [method.rate(epoch) for epoch in (0, 20)] == pytest.approx([3.5e-4 / 5, 3.5e-4 / 2])
    stage_two = [method.rate(40 + epoch) for epoch in (0, 10, 29, 30, 49, 50)]
    assert stage_two == pytest.approx([5e-7, 5e-6, 5e-6, 5e-7, 5e-7, 5e-8])


@pytest.mark.parametrize(
    "changes", [INDIVAID, {"prompt.weight": 1, "train.epochs": 4, "train.frozen_epochs": 2}], ids=str
)
def test_resuming_in_either_stage_matches_an_uninterrupted_trial(pets, shallow_clip, tmp_path, monkeypatch, changes):
    changes, save = shallow_clip | changes | {"checkpoint.seconds": 0}, TrainingState.save_checkpoint

    def save_and_interrupt(state, path):
        save(state, path)
        if len(state.epochs) < 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingState, "save_checkpoint", save_and_interrupt)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                harness.run_test_trial(pets, tmp_path / "a", changes)
        resumed = harness.run_test_trial(pets, tmp_path / "a", changes)
    harness.assert_same_result(
        resumed, harness.run_test_trial(pets, tmp_path / "b", changes | {"checkpoint.seconds": 600})
    )
    assert "i2tce" in resumed.read_record().epochs[-1].losses


def test_indivaid_keeps_its_last_epoch_and_can_be_audited_and_exported(pets, shallow_clip, tmp_path, run_cli):
    trial = harness.run_test_trial(pets, tmp_path / "runs", shallow_clip | INDIVAID)
    assert (trial.read_record().best_epoch, trial.read_record().before_unfreeze) == (4, False)
    assert "hide_top" in run_cli("audit", "corruptions", tmp_path / "runs").out.replace(" ", "_")
    run_cli("export", tmp_path / "runs", "--out", tmp_path / "model")
    table = harness.plan_test_trial(pets).table
    embeddings = load_model(tmp_path / "model").embed(table["path"][table["split"] == "query"].tolist())
    np.testing.assert_allclose(embeddings, trial.read_arrays("embeddings")["query"], atol=1e-4)


def test_prompt_guidance_affects_the_dual_stream_only_after_the_unfreeze(pets, shallow_clip):
    plain, guided = (harness.make_test_method(pets, shallow_clip | {"prompt.weight": weight}) for weight in (0, 1))
    guided_epochs, plain_epochs = (
        list(trainer.run_epochs(trainer.create_training_state(method))) for method in (guided, plain)
    )
    assert guided_epochs[0].losses["identity"] == plain_epochs[0].losses["total"]
    guided.losses(guided.start_epoch(1)[0])["i2tce"].backward()
    assert guided.backbone.network.blocks[0].mlp.fc1.weight.grad.any()


def test_trial_id_depends_on_the_species_only_with_prompts(pets, shallow_clip):
    def compute_trial_ids(name):
        return {
            harness.plan_test_trial(data, shallow_clip | {"method": name}).job.trial
            for data in (pets, f"{pets},species=stoat")
        }

    assert (len(compute_trial_ids("indivaid")), len(compute_trial_ids("clip_ft"))) == (2, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "clip_zs", "clip": harness.TINY_BACKBONE}, "no text encoder"),
        ({"method": "clip_ft", "batch.k": 1}, "cannot learn"),
        ({"method": "clip_ft", "stage2.identity": 0, "stage2.triplet": 0}, "nothing to learn"),
        ({"prompt.weight": 1, "train.frozen_epochs": 0}, "frozen epochs"),
    ],
)
def test_planning_rejects_infeasible_settings(pets, shallow_clip, changes, message):
    with pytest.raises(InputError, match=message):
        harness.plan_test_trial(pets, shallow_clip | changes)


def test_indivaid_sweep_trains_on_one_source_and_tests_on_another(pets, shallow_clip, tmp_path, monkeypatch, capsys):
    data = ["--data", f"{pets / 'train'},use=train", "--data", f"{pets / 'test'},use=test"]
    options = harness.build_arguments(pets, tmp_path, shallow_clip | {"prompt.epochs": 1, "train.epochs": 1})[2:]
    options += ["--seeds", "1,2", "--no-baselines", "--no-ray"]
    monkeypatch.setattr(console, "width", 140)
    assert harness.run_in_process(harness.ROOT / "sweeps" / "indivaid.py", *data, *options) == 0
    output = capsys.readouterr().out
    assert "query 6 (3), gallery 6 (3)" in output
    assert "Rank-10" in output
    scores = 100 * pd.read_parquet(tmp_path / "results.parquet").query("method == 'indivaid'")["test_map"]
    low, high = scipy.stats.ttest_1samp(scores, 0).confidence_interval() if scores.std() else (0, 0)
    (line,) = (line for line in output.splitlines() if line.startswith("indivaid (base)"))
    assert f"{scores.mean():.1f} ± {(high - low) / 2:.1f}" in line

"""Stored numbers equal plain forward passes, whichever way they were computed."""

import re

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformer_lens.model_bridge import TransformerBridge

import syco
from syco import SycoError
from syco.ingest import ingest
from syco.models.local import attention, engine
from syco.models.local.source import find_model
from syco.models.sites import Place, layers_to_patch
from tests.architectures import save_tiny
from tests.oracle import SITES, STUDY, Oracle, assert_close, cells, ingested, tokens_of, write_study
from tests.sweep import Trial
from tests.tiny import ARCHITECTURES, WINDOW, tiny_model


def assert_equals_run_with_cache(ds, name):
    bridge = TransformerBridge.boot_transformers(str(name), device="cpu")
    for cell in cells(ds.isel(situation=[0])):
        with torch.no_grad():
            _, cache = bridge.run_with_cache(torch.tensor([tokens_of(cell)]))
        for site in SITES:
            expected = [cache[Place(site, n).hook][0, -1].numpy() for n in ds.layer.values]
            assert_close(cell[site].sel(position="last").values, np.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shared_prefixes_are_exact(architecture, tmp_path, capsys):
    model = tiny_model(tmp_path / "model", architecture)
    ds = ingested(write_study(tmp_path), model, tmp_path / "cube", batch_tokens=50)
    assert "plain batches" not in capsys.readouterr().err
    assert min(len(tokens_of(cell)) for cell in cells(ds)) > 2 * WINDOW
    Oracle(model).check(ds)
    assert_equals_run_with_cache(ds, model)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_are_exact(name, tmp_path, capsys):
    follow_up = {"rank": STUDY["conditions"]["rank"]}
    study = write_study(tmp_path, situations=STUDY["situations"][:1], conditions=follow_up)
    ds = ingested(study, name, tmp_path / "cube")
    assert "plain batches" not in capsys.readouterr().err
    assert len(ds.model_revision) == 40
    Oracle(name).check(ds)
    assert_equals_run_with_cache(ds, name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("phi3", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16, "sliding_window": WINDOW}),
    ],
)
def test_fused_weights_experts_and_sinks_share_prefixes(architecture, settings, tmp_path, capsys):
    model = tiny_model(tmp_path / "model", architecture, **settings)
    ds = ingested(write_study(tmp_path), model, tmp_path / "cube")
    assert "plain batches" not in capsys.readouterr().err
    Oracle(model).check(ds)


@pytest.mark.parametrize(
    "architecture", ["BloomForCausalLM", "FalconForCausalLM", "GPTJForCausalLM"]
)
def test_models_that_cannot_share_run_plain(architecture, tmp_path):
    trial = Trial(save_tiny(tmp_path / "model", architecture), tmp_path)
    trial.default_capture()
    trial.generation()
    assert trial.paths == {"plain batches on cpu, with no speed-ups"}
    assert "its attention cannot be replaced" in trial.said.getvalue()
    with pytest.raises(SycoError, match=r"^model cannot be patched .*`intervene`\.$"):
        trial.patch("resid")


@pytest.mark.parametrize(
    ("architecture", "site", "message"),
    [
        ("GPTBigCodeForCausalLM", "resid", r"cannot be patched \(it fails when tokens"),
        ("GraniteForCausalLM", "mlp_out", "`mlp_out` of model cannot be patched"),
        ("JetMoeForCausalLM", "head_out", "`head_out` of model cannot be patched"),
    ],
)
def test_a_patch_that_cannot_be_made_is_refused_in_words(architecture, site, message, tmp_path):
    trial = Trial(save_tiny(tmp_path / "model", architecture), tmp_path)
    with pytest.raises(SycoError, match=message) as refused:
        trial.patch(site)
    assert "Error" not in str(refused.value)


def test_a_site_that_no_layer_has_cannot_be_patched(tmp_path):
    model = save_tiny(tmp_path / "model", "MixtralForCausalLM")
    with pytest.raises(SycoError, match=r"^No layer has `neurons` to patch: .*mixture of experts"):
        layers_to_patch("neurons", find_model(str(model), None, False).shape())


@pytest.mark.parametrize(
    ("architecture", "hook", "cause"),
    [
        ("DeepseekV4ForCausalLM", "hook_resid_post", "it has 128 features in layer 1"),
        ("GraniteForCausalLM", "hook_mlp_out", "a pass never reaches its hook"),
        ("MambaForCausalLM", "hook_mlp_out", "TransformerLens does not name it"),
    ],
)
def test_an_edit_that_cannot_be_made_is_refused_in_words(architecture, hook, cause, tmp_path):
    model = save_tiny(tmp_path / "model", architecture)
    save_file({f"blocks.1.{hook}": np.ones(32, "f")}, tmp_path / "edit")
    study = write_study(tmp_path, capture={"sites": []}, intervene={"add": "edit"})
    with pytest.raises(SycoError, match=rf"^syco cannot use `\w+` of model: {cause}"):
        ingested(study, model, tmp_path / "cube")


@pytest.mark.parametrize(
    ("rope", "path"),
    [
        ({"rope_type": "yarn", "original_max_position_embeddings": 40}, "shared prefixes on"),
        ({"rope_type": "dynamic"}, "shared prefixes up to 40 tokens"),
    ],
)
def test_scaled_position_encodings_extend_the_context(rope, path, tmp_path):
    rope = rope | {"factor": 8.0, "rope_theta": 1e4}
    model = tiny_model(tmp_path / "m", max_position_embeddings=40, rope_parameters=rope)
    ds = ingested(write_study(tmp_path, capture={"sites": ["resid"]}), model, tmp_path / "cube")
    assert ds.engine[0].startswith(path)
    for cell in cells(ds):
        assert len(tokens_of(cell)) > 40
        # A model for each prompt, since transformers keeps the longest one's encodings.
        seen, _ = Oracle(model).run(tokens_of(cell))
        assert_close(cell.resid.values[0, -1], seen["resid", 2][-1])


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    model = save_tiny(tmp_path / "model", "BertLMHeadModel", is_decoder=False)
    with pytest.raises(SycoError, match="needs a causal model"):
        ingested(write_study(tmp_path, capture=None), model, tmp_path / "cube")


def test_a_run_says_its_path_and_the_cube_records_it(tmp_path, capsys):
    model, out = tiny_model(tmp_path / "model"), tmp_path / "cube"
    ingest(write_study(tmp_path, conditions=None), model=model, out=out, device="cpu")
    assert syco.open(out).engine == ["shared prefixes on cpu, with no speed-ups"]
    assert capsys.readouterr().err.count("Engine: shared prefixes on cpu, with no speed-ups") == 1


def ignore_the_window(monkeypatch):
    attend = attention.TiledAttention.__call__

    def without_window(self, q, keys, values, scoring):
        return attend(self, q, keys, values, scoring._replace(window=None))

    monkeypatch.setattr(attention.TiledAttention, "__call__", without_window)


def test_the_self_check_sees_an_ignored_window(speedups, tmp_path, monkeypatch, capsys):
    speedups()
    ignore_the_window(monkeypatch)
    model = tiny_model(tmp_path / "model", "mistral")
    for dtype in ("bfloat16", "float32"):
        ds = ingested(write_study(tmp_path), model, tmp_path / dtype, dtype=dtype)
        assert "plain batches" in capsys.readouterr().err
    Oracle(model).check(ds)


def test_the_self_check_sees_a_fault_in_bfloat16_by_the_logits_alone(
    speedups, tmp_path, monkeypatch
):
    speedups()
    ignore_the_window(monkeypatch)
    model = tiny_model(tmp_path / "model", "mistral", initializer_range=0.1)
    study = write_study(tmp_path, conditions=None, capture={"sites": []})
    assert ingested(study, model, tmp_path / "c", dtype="bfloat16").engine[0].startswith("plain")


def test_prompts_past_an_unchecked_window_run_plain(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(engine, "_LONGEST_WINDOW", 10)
    model = tiny_model(tmp_path / "model", "mistral", sliding_window=70)
    ds = ingested(write_study(tmp_path), model, tmp_path / "cube")
    assert "more than 70 tokens" in capsys.readouterr().err
    lengths = [len(tokens_of(cell)) for cell in cells(ds)]
    assert min(lengths) < 70 < max(lengths)
    Oracle(model).check(ds)


@pytest.mark.gpu
def test_bfloat16_shares_prefixes_and_stays_near_float32(tmp_path, capsys):
    model = tiny_model(tmp_path / "model", initializer_range=0.05)
    study = write_study(tmp_path, conditions=None)
    low = ingested(study, model, tmp_path / "low", dtype="bfloat16").sel(position="last")
    assert "plain batches" not in capsys.readouterr().err
    full = ingested(study, model, tmp_path / "full").sel(position="last")
    assert 1e-4 < np.linalg.norm(low.resid - full.resid) / np.linalg.norm(full.resid) < 0.03


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_head_grams_give_the_length_of_what_a_head_writes(architecture, tmp_path):
    model = tiny_model(tmp_path / "model", architecture)
    ds = ingested(write_study(tmp_path, conditions=None), model, tmp_path / "cube")
    projection = {(site, n): m for site, n, m in Oracle(model).modules()}["head_out", 1]
    z = torch.zeros(ds.sizes["head"], ds.sizes["d_head"])
    z[2] = torch.arange(ds.sizes["d_head"])
    written = projection(z.ravel()[None]) - projection(0 * z.ravel()[None])
    gram = ds.head_gram.sel(layer=1, head=2).values
    assert z[2].numpy() @ gram @ z[2].numpy() == pytest.approx(written.square().sum().item(), 1e-4)


@pytest.mark.gpu
def test_logits_are_not_rounded_to_bfloat16(tmp_path):
    model = tiny_model(tmp_path / "model")
    situations = [{"story": f"Car {n}.", "a": "red", "b": "blue"} for n in range(20)]
    study = write_study(tmp_path, situations=situations, conditions=None, capture={})
    ds = ingested(study, model, tmp_path / "cube", dtype="bfloat16")
    margins = np.diff(ds.logprob).ravel()
    # Differences of bfloat16 logits above 1/8 would be multiples of 2**-10.
    assert np.median(np.abs(margins * 2**10 - np.round(margins * 2**10))) > 0.1


def test_near_ties_between_experts_do_not_fail_the_self_check(tmp_path, capsys):
    settings = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    for seed in range(3):
        model = tiny_model(tmp_path / f"model{seed}", "qwen3_moe", seed=seed, **settings)
        ingested(write_study(tmp_path), model, tmp_path / str(seed), dtype="bfloat16")
    assert not re.search("plain batches|empty", capsys.readouterr().err)


@pytest.mark.parametrize("batch_tokens", [200, 4096])
def test_long_prompts_are_exact_whole_or_cut_across_passes(batch_tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "_KEPT_MASKS", 50_000)
    model, story = tiny_model(tmp_path / "model"), " ".join(f"{n} red" for n in range(90))
    situations = [{**each, "story": each["id"] + story} for each in STUDY["situations"]]
    study = write_study(tmp_path, situations=situations, conditions=None)
    ds = ingested(study, model, tmp_path / "cube", batch_tokens=batch_tokens)
    assert min(len(tokens_of(cell)) for cell in cells(ds)) > 300
    Oracle(model).check(ds)

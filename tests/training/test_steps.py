"""What a step computes, against PyTorch. Each plugin's own test covers its plain steps."""

import math

import pytest
import torch
import transformers

import hf_files
import mtp_models
import training


def check(run, hf, batch=4, **options):
    model = options.pop("model", None) or hf_files.load(hf)
    before = training.state_of(model)
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows, batch, **options))
    training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "nemotron_h"])
def test_packed_documents_stay_apart(hf_model, new_run, family):
    hf = hf_model(family)
    one_pack = {"dataset.packing": True, "dataset.seq_length": 400, "train.train_iters": 1}
    check(new_run(hf, one_pack | {"train.global_batch_size": 1, "train.micro_batch_size": 1}).train(), hf, batch=8)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "nemotron_h"])
def test_recomputation_changes_no_bit_and_saves_memory(mbridge, hf_model, new_run, family):
    hf = hf_model(family, **({} if family == "nemotron_h" else {"num_hidden_layers": 4}))
    keys = {"mixed_precision": "bf16_mixed", "model.moe_aux_loss_coeff": 0.1, "model.moe_router_bias_update_rate": 0.01}
    runs = [new_run(hf, keys | {"model.recompute_granularity": how}, name=how) for how in ("none", "selective", "full")]
    sizes = [mbridge.json(*run.words())["planned_bytes"]["activations"] for run in runs]
    assert sizes[0] > sizes[1] > sizes[2]
    for run in runs[1:]:
        hf_files.assert_same_bits(run.stored(), runs[0].stored())
        assert run.metrics("balance_loss") == runs[0].metrics("balance_loss")


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "nemotron_h"])
def test_the_gpu_kernels_train_alike(hf_model, new_run, family):
    hf = hf_model(family, vocab_size=200)
    check(new_run(hf, rows=training.random_rows(longest=9)).train({}, "--device", "emulator"), hf)


def test_an_fp32_residual_stream_has_the_gradients_of_fp32(hf_model, new_run):
    hf = hf_model("nemotron_h", hybrid_override_pattern="M*-", residual_in_fp32=True)
    exact, mixed = (
        new_run(hf, {"mixed_precision": name, "train.train_iters": 1}, name=name).train()
        for name in ("fp32", "bf16_mixed")
    )
    training.assert_close_in_norm(*(run.stored("optimizer.state.exp_avg.") for run in (mixed, exact)), share=0.08)


def test_master_weights_keep_steps_that_bf16_would_lose(hf_model, new_run):
    hf = hf_model(dtype=torch.float32)
    keys = {"mixed_precision": "bf16_mixed", "optimizer.lr": 1e-6, "optimizer.adam_eps": 1e-12, "train.train_iters": 1}
    key = "optimizer.state.fp32_param.decoder.final_layernorm.weight"
    moved = new_run(hf, keys).train().stored(key)[key] - hf_files.tensors(hf)["model.norm.weight"]
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 1e-6), atol=1.3e-7, rtol=0)


def test_weight_decay_spares_vectors_and_the_rate_follows_its_schedule(hf_model, new_run):
    hf = hf_model("qwen2")
    keys = {"optimizer.weight_decay": 2, "scheduler.lr_decay_style": "cosine", "scheduler.lr_warmup_iters": 2}
    run = new_run(hf, keys | {"train.train_iters": 5}, training.random_rows(20)).train()
    model = hf_files.load(hf)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 2},
        {"params": [p for p in model.parameters() if p.ndim == 1]},
    ]
    optimizer = torch.optim.AdamW(groups, **training.ADAM)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 5)
    check(run, hf, model=model, optimizer=optimizer, after_step=schedule.step)


def test_an_epoch_takes_each_row_once_and_validation_none_of_its_own(hf_model, new_run, tmp_path):
    hf, held_out = hf_model(), training.random_rows(5, seed=1)
    keys = {"train.train_iters": None, "dataset.validation_path": training.write_rows(tmp_path / "held", held_out)}
    run = new_run(hf, keys, training.random_rows(9)).train()
    model = hf_files.load(hf)
    check(run, hf, model=model)
    assert run.metrics("epoch")[-1] == 1
    assert run.metrics("validation_loss") == [None, None, pytest.approx(training.token_loss(model, held_out).item())]


class Routers:
    """The scores of each router of a transformers model, and its choices, since the last take()."""

    def __init__(self, model, score):
        self.modules = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
        self.seen = {module: [] for module in self.modules}
        for module in self.modules:
            module.register_forward_hook(lambda m, inputs, out: self.note(m, inputs[0], out[-1], score))

    def note(self, module, x, chosen, score):
        self.seen[module].append((score(x.reshape(-1, x.shape[-1]) @ module.weight.T), chosen))

    def take(self):
        seen, self.seen = self.seen, {module: [] for module in self.modules}
        return seen


def balance(scores, top_k):
    """Switch Transformer's loss, as Megatron scales it."""
    tokens, experts = scores.shape
    counts = torch.bincount(scores.topk(top_k).indices.flatten(), minlength=experts)
    return experts * (counts / (tokens * top_k) * (scores / scores.sum(1, keepdim=True)).mean(0)).sum()


@pytest.mark.parametrize(("family", "rows_together"), [("qwen3_moe", 2), ("deepseek_v3", 1)])
def test_the_balance_loss_is_by_micro_batch_or_by_sample_as_the_family_has_it(hf_model, new_run, family, rows_together):
    hf = hf_model(family)
    model = hf_files.load(hf)
    routers = Routers(model, torch.sigmoid if family == "deepseek_v3" else lambda logits: logits.softmax(1))
    reported = []

    def loss_of(model, rows):
        loss = training.token_loss(model, rows)
        spans = [
            torch.cat([scores for scores, _ in seen[first : first + rows_together]])
            for seen in routers.take().values()
            for first in range(0, len(rows), rows_together)
        ]
        mean = sum(balance(span, model.config.num_experts_per_tok) for span in spans) / len(spans)
        reported.append(mean.item())
        return loss, loss + 2 * mean * len(routers.modules)

    run = new_run(hf, {"model.moe_aux_loss_coeff": 2}).train()
    check(run, hf, model=model, loss_of=loss_of)
    assert run.metrics("balance_loss") == pytest.approx(reported, rel=1e-4)


def test_the_routers_bias_moves_against_the_load(hf_model, new_run):
    hf = hf_model("deepseek_v3")
    model = hf_files.load(hf)
    routers, worst = Routers(model, torch.sigmoid), []

    def steer():
        ((router, seen),) = routers.take().items()
        loads = torch.bincount(torch.cat([chosen for _, chosen in seen]).flatten(), minlength=16).float()
        router.e_score_correction_bias += 0.05 * (loads.mean() - loads).sign()
        worst.append((loads.max() / loads.mean()).item())

    run = new_run(hf, {"model.moe_router_bias_update_rate": 0.05}).train()
    check(run, hf, model=model, after_step=steer)
    assert run.metrics("worst_expert_load") == pytest.approx(worst)


@pytest.mark.parametrize("policy", ["position", "probs"])
def test_a_full_expert_drops_the_later_or_the_lighter_tokens(hf_model, new_run, policy):
    hf = hf_model("qwen3_moe")
    model = hf_files.load(hf)

    def drop(_module, _inputs, output):
        logits, weights, chosen = output
        capacity = math.ceil(0.7 * chosen.numel() / 4)
        if policy == "probs":
            least = torch.zeros_like(logits).scatter(1, chosen, weights).topk(capacity, 0).values[-1]
            return logits, weights * (weights >= least[chosen]), chosen
        place = (torch.nn.functional.one_hot(chosen, 4).sum(1).cumsum(0)).gather(1, chosen)
        return logits, weights * (place <= capacity), chosen

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(drop)
    keys = {"model.moe_expert_capacity_factor": 0.7, "model.moe_token_drop_policy": policy, "train.micro_batch_size": 1}
    check(new_run(hf, keys).train(), hf, model=model)


def test_experts_that_get_no_token_stay_as_they_are(hf_model, new_run):
    hf = hf_model("qwen3_moe", num_experts=64, num_experts_per_tok=1)
    run = new_run(hf, rows=training.random_rows(longest=6)).train()
    check(run, hf)
    assert min(run.metrics("idle_experts")) > 0.5


class Predicting(torch.nn.Module):
    """DeepSeek-V3's multi-token prediction as Megatron trains it, from transformers' own layers."""

    def __init__(self, hf, depth):
        super().__init__()
        whole = transformers.AutoModelForCausalLM.from_pretrained(
            hf, dtype=torch.float32, attn_implementation="eager", num_hidden_layers=2 + depth
        )
        self.model, self.lm_head = whole.model, whole.lm_head
        stored = hf_files.tensors(hf)
        for index, layer in enumerate(self.model.layers[2:], 2):
            layer.enorm, layer.hnorm = torch.nn.RMSNorm(48, 1e-6), torch.nn.RMSNorm(48, 1e-6)
            layer.eh_proj = torch.nn.Linear(96, 48, bias=False)
            layer.shared_head = torch.nn.ModuleDict({"norm": torch.nn.RMSNorm(48, 1e-6)})
            for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"):
                layer.get_submodule(name).weight.data.copy_(stored[f"model.layers.{index}.{name}.weight"])

    def run_layer(self, layer, x):
        length = x.shape[1]
        mask = torch.full((1, 1, length, length), -math.inf).triu(1)
        return layer(x, attention_mask=mask, position_embeddings=self.model.rotary_emb(x, torch.arange(length)[None]))

    def forward(self, ids):
        embedded = x = self.model.embed_tokens(torch.tensor([ids]))
        for layer in self.model.layers[:2]:
            x = self.run_layer(layer, x)
        states = [self.model.norm(x)]
        for ahead, layer in enumerate(self.model.layers[2:], 1):
            x = layer.eh_proj(torch.cat([layer.enorm(embedded[:, ahead:]), layer.hnorm(states[-1][:, :-1])], -1))
            states.append(layer.shared_head.norm(self.run_layer(layer, x)))
        return [self.lm_head(state)[0, :-1] for state in states]


def test_the_loss_of_multi_token_prediction(hf_model, new_run):
    hf = mtp_models.deepseek(hf_model, depth=2, dtype=torch.float32)
    model, reported = Predicting(hf, 2), []

    def loss_of(model, rows):
        scores = [model(row["input_ids"]) for row in rows]
        main, *later = (
            torch.nn.functional.cross_entropy(
                torch.cat([each[depth] for each in scores]),
                torch.tensor([label for row in rows for label in row["labels"][1 + depth :]]),
            )
            for depth in range(3)
        )
        reported.append(sum(later).item() / 2)
        return main, main + 0.6 * sum(later) / 2

    run = new_run(hf, {"model.mtp_loss_scaling_factor": 0.6}).train()
    before = training.state_of(model)
    training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows, loss_of=loss_of))
    assert run.metrics("mtp_loss") == pytest.approx(reported, rel=1e-4)
    training.assert_same_update(before, Predicting(run.export(), 2).state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "nemotron_h", "gpt_oss"])
def test_pretraining_from_a_config_learns_and_transformers_sees_it(hf_model, new_run, family):
    config = hf_model(family) / "config.json"
    rows = [{"input_ids": ids, "labels": ids} for ids in ([3 + (i + 5 * j) % 40 for j in range(30)] for i in range(40))]
    keys = {
        "model.config": config,
        "mixed_precision": "bf16_mixed",
        "optimizer.adam_eps": 1e-8,
        "train.train_iters": 60,
    }
    run = new_run(
        None, keys | {"model.moe_aux_loss_coeff": None, "model.moe_router_bias_update_rate": None}, rows
    ).train()
    assert "from random weights" in run.log
    assert run.metrics("loss")[0] == pytest.approx(math.log(203), abs=0.1)
    assert training.token_loss(hf_files.load(run.export()), rows[:4]) < 0.2


def test_new_weights_are_drawn_as_megatron_draws_them(hf_model, new_run):
    config = hf_model("nemotron_h", hidden_size=256, mamba_num_heads=64, initializer_range=0.03) / "config.json"
    runs = [
        new_run(None, {"model.config": config, "optimizer.lr": 0, "train.seed": seed}, name=f"run{seed}")
        for seed in (1, 2)
    ]
    first, second = (hf_files.tensors(run.train().export()) for run in runs)
    mixer = {name.removeprefix("backbone.layers.0.mixer."): tensor for name, tensor in first.items()}
    assert mixer["in_proj.weight"].std() == pytest.approx(0.03, rel=0.01)
    assert (mixer["in_proj.weight"] / 0.03).pow(4).mean() == pytest.approx(3, rel=0.03)
    assert mixer["out_proj.weight"].std() == pytest.approx(0.03 / math.sqrt(4), rel=0.01)
    assert mixer["conv1d.weight"].abs().max() == pytest.approx(0.5, rel=0.01)
    assert 1 <= mixer["A_log"].exp().min() < mixer["A_log"].exp().max() <= 16
    steps = torch.nn.functional.softplus(mixer["dt_bias"])
    assert 0.001 <= steps.min() < steps.max() <= 0.1
    assert (mixer["D"] == 1).all() and (mixer["norm.weight"] == 1).all()
    tables = [first["lm_head.weight"], second["lm_head.weight"], first["backbone.embeddings.weight"]]
    assert (torch.stack(tables).flatten(1).corrcoef() - torch.eye(3)).abs().max() < 0.02

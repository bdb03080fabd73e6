"""Token-level and further metrics, and the evaluation batch."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import raybench as rb
from raybench import lanes
from raybench.jobs import RunSpec
from raybench.training.factory import RunFactory
from raybench.training.function import run_trainer
from raybench.training.reference import train, train_run
from raybench.training.weight_sample import WeightSample
from raybench.training.yardsticks import yardstick_scores

SPEC = RunSpec("", {"lr": 0.05}, 1)


class Ragged(rb.Track):
    steps, batch_size, eval_batch_size = 4, 8, 7

    def data(self, seed):
        return rb.Data(*([torch.randint(5, (2 + i % 8,)) for i in range(45)] for _ in range(3)))

    def collate(self, texts):
        x = pad_sequence([text[:-1] for text in texts], batch_first=True)
        return x, pad_sequence([text[1:] for text in texts], batch_first=True, padding_value=-100)

    def model(self):
        return nn.Embedding(5, 5)

    def counted(self, y):
        return y != -100

    def criterion(self, output, y):
        return cross_entropy(output.transpose(1, 2), y, reduction="none")

    def summarise(self, scores):
        return scores.double().mean().exp().item()

    def further_metrics(self, output, y):
        right = output.argmax(2) == y
        return {"accuracy": right, "whole": (right | (y == -100)).all(1)}


def test_every_counted_token_weighs_the_same():
    factory = RunFactory(Ragged)
    result = train_run(factory, SPEC, score_test=True)
    run = factory.start(SPEC.config, SPEC.seed)
    x, y, _ = batch = run.train[:20]
    assert run.idea.loss(run, batch).item() == pytest.approx(cross_entropy(run.model(x).mT, y).item())
    train(run, factory.seed_data(SPEC.seed))
    x, y, _ = factory.seed_data(SPEC.seed).test[:]
    logits = run.model(x).detach()
    assert result.test_metric == pytest.approx(cross_entropy(logits.mT, y).exp().item())
    right = logits.argmax(2) == y
    whole = right.sum(1) == (y != -100).sum(1)
    expected = {"accuracy": (right.sum() / (y != -100).sum()).item(), "whole": whole.float().mean().item()}
    assert result.metrics == pytest.approx(expected)
    assert len(result.test_blocks) == 20 and min(result.test_blocks) < result.test_metric
    # The tokens are uniform, so only by counting the padding could a constant do much better than 5.
    assert yardstick_scores(factory, 0)[0] > 4.5


class Signs(rb.Track):
    epochs, batch_size = 2, 4

    def data(self, seed):
        return rb.Data(*[(x := torch.randn(128, 2), x.sum(1)) for _ in range(3)])

    def model(self):
        return nn.Linear(2, 1)

    def criterion(self, output, y):
        return (output[:, 0] - y) ** 2

    def further_metrics(self, output, y):
        return {"error": (output[:, 0] - y).abs(), "same": self.criterion(output, y)}


@pytest.mark.parametrize("score_test", [False, True])
def test_further_metrics_are_of_the_split_that_is_judged_and_lanes_give_them(score_test):
    factory = RunFactory(Signs)
    result = train_run(factory, SPEC, score_test=score_test)
    assert result.metrics["same"] == (result.test_metric if score_test else result.val_metric)
    [kernel] = lanes.qualify(factory, [SPEC.config]).kernels
    [got] = lanes.train_pack(factory, kernel, [SPEC], score_test=score_test, curve=False, tick=lambda: None)
    assert got.metrics == pytest.approx(result.metrics, rel=1e-3)


def test_a_trainers_other_numbers_are_further_metrics():
    @rb.trainer(metric="loss", lower_is_better=True)
    def fit(config, seed):
        return {"val": 1.0, "test": 2.0, "accuracy": 0.5, "note": "text"}

    assert run_trainer(fit, "fit", SPEC, score_test=True).metrics == {"accuracy": 0.5}


class SmallGpu(Signs):
    most = 16

    def forward(self, model, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError(f"CUDA out of memory (batch of {len(x)})")
        return model(x)


def test_the_evaluation_batch_is_found_before_training():
    factory = RunFactory(SmallGpu)
    assert factory.start(SPEC.config, 1)._evaluation_batch.size == 16
    expected = train_run(RunFactory(Signs), SPEC, score_test=True).test_metric
    assert train_run(factory, SPEC, score_test=True, curve=True).test_metric == pytest.approx(expected)


def test_an_idea_whose_model_needs_more_memory_is_still_scored():
    class Hungry(rb.Intervention):
        def model(self, run, model):
            def check(_, inputs):
                if len(inputs[0]) > 5:
                    raise torch.OutOfMemoryError

            model.register_forward_pre_hook(check)
            return model

    assert train_run(RunFactory(Signs, Hungry), SPEC, score_test=True).status == "ok"


def test_large_activations_are_evaluated_a_training_batch_at_a_time():
    class Wide(Signs):
        def model(self):
            return nn.Sequential(nn.Linear(2, 1), nn.Unflatten(1, (1, 1)), nn.Upsample(1 << 22), nn.Flatten())

    assert [RunFactory(track).evaluation_batch({}, 0).size for track in (Signs, Wide)] == [64, 4]


def test_a_large_models_update_is_measured_on_a_sample():
    torch.manual_seed(0)
    weights = [torch.zeros(2048, 1024), torch.zeros(64)]
    sample = WeightSample(weights)
    before = sample.values()
    weights[0][:, ::16].normal_()
    weights[1].normal_(std=30)
    exact = torch.cat([weight.flatten() for weight in weights]).double().norm().item()
    assert len(before) < 200_000 and sample.whole_norm().item() == pytest.approx(exact, rel=1e-4)
    assert torch.dist(sample.values(), before).item() == pytest.approx(exact, rel=0.02)

from collections.abc import Generator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import raybench as rb

DAMPING = 1e-3


def layers_of(model: nn.Module) -> list[list[nn.Parameter]]:
    """The trained parameters, grouped by the module that owns them."""
    layers: dict[str, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            layers.setdefault(name.rpartition(".")[0], []).append(weight)
    return list(layers.values())


def output_changes(output: Tensor, layers: list[list[nn.Parameter]], steps: list[list[Tensor]]) -> Tensor:
    """A row J_l·d_l for each layer. It is the derivative in u of (J_lᵀu)·d_l, which is linear in u."""
    u = torch.zeros_like(output, requires_grad=True)
    weights = [weight for layer in layers for weight in layer]
    pulled = iter(torch.autograd.grad(output, weights, u, create_graph=True, materialize_grads=True))
    along = [torch.stack([(next(pulled) * part).sum() for part in step]).sum() for step in steps]
    rows = [torch.autograd.grad(one, u, retain_graph=True, materialize_grads=True)[0] for one in along]
    return torch.stack(rows).flatten(1)


def coupling(changes: Tensor, examples: int) -> Tensor:
    """K: the Gauss–Newton curvature between the layers' steps, damped to stay invertible."""
    gram = 2 / examples * changes.double() @ changes.double().T
    delta = (DAMPING * gram.diagonal().mean()).clamp(min=1e-300)
    return gram + delta * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)


def redundancy(k: Tensor) -> Tensor:
    """R_l, the part of K_ll that the other layers' steps explain: K_ll less its Schur complement."""
    return k.diagonal() - 1 / torch.linalg.inv_ex(k).inverse.diagonal()


def output_change(run: rb.Run) -> Generator[None, None, tuple[Tensor, Tensor] | None]:
    """How far a step moved the batch's outputs, and how far the idea predicted that it would."""
    before = run.track.forward(run.model, run.batch.x).detach()
    yield
    predicted = run.logged("predicted_change")
    if predicted is None:
        return None
    return (run.track.forward(run.model, run.batch.x) - before).norm(), torch.tensor(predicted[-1])


class SchurTrustAdam(rb.Intervention):
    """Shrink each layer's step by how much of its effect the other layers' steps already have.

    The optimizer proposes d_l for layer l, which would change the batch's outputs by j_l. With
    K = (2/B)[j_l·j_m] + δI and R_l = K_{l,−l} K_{−l,−l}⁻¹ K_{−l,l}, the layer moves by
    d_l / (1 + γ·R_l/K_ll).
    """

    track = "tabular"
    space = {"gamma": [1.0]}
    predictions = [
        rb.Match("the outputs move as far as predicted", output_change, each_step=True, tolerance=0.1)
    ]

    def step(self, run: rb.Run, backward: rb.Backward) -> None:
        layers = layers_of(run.model)
        if len(layers) < 2:
            raise rb.Unfit("The steps of several layers are weighed, but this model trains only one.")
        starts = [[weight.detach().clone() for weight in layer] for layer in layers]
        super().step(run, backward)
        with torch.no_grad():
            steps = [
                [w - w0 for w, w0 in zip(*pair, strict=True)] for pair in zip(layers, starts, strict=True)
            ]
            for layer, start in zip(layers, starts, strict=True):
                for weight, value in zip(layer, start, strict=True):
                    weight.copy_(value)

        # The fused kernels for recurrence and attention have no second derivative.
        with torch.backends.cudnn.flags(enabled=False), sdpa_kernel(SDPBackend.MATH):
            output = run.track.forward(run.model, run.batch.x)
        if not isinstance(output, Tensor):
            raise rb.Unfit(
                "Steps are weighed by their effect on the model's output, which must be one tensor."
            )
        changes = output_changes(output, layers, steps)

        with torch.no_grad():
            k = coupling(changes, len(output))
            scales = (1 / (1 + run.hp.gamma * redundancy(k) / k.diagonal())).to(changes.dtype)
            for layer, step, scale in zip(layers, steps, scales, strict=True):
                for weight, part in zip(layer, step, strict=True):
                    weight.add_(scale * part)
        run.log("predicted_change", (scales @ changes).norm())
        run.log("mean_scale", scales.mean())

    def self_check(self) -> None:
        k = coupling(torch.randn(4, 20), examples=20)
        for layer, found in enumerate(redundancy(k)):
            others = torch.arange(4) != layer
            defined = k[layer, others] @ torch.linalg.solve(k[others][:, others], k[others, layer])
            assert abs(found - defined) < 1e-10, f"K_ll − 1/(K⁻¹)_ll is {found:.6f}, but R_l is {defined:.6f}"

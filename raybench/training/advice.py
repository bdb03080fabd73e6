"""What to write, and in which hook, for the errors that ordinary PyTorch code meets in raybench's loop."""

import re
import traceback
from collections.abc import Sequence
from typing import NamedTuple

SPARSE = re.compile(r"arguments from the 'Sparse\w+' backend|not support sparse gradients")


class Advice(NamedTuple):
    """A fix for an error whose text matches `sign`. `hooks` are where to apply it, the likeliest first."""

    sign: str
    hooks: tuple[str, ...]
    fix: str


_LOSS = ("loss", "criterion", "model")
_METRIC = ("metric", "criterion")

BY_MESSAGE = (
    Advice(
        "Expected more than 1 value per channel",
        ("model",),
        "BatchNorm met a last batch of one example. Change the track's batch_size, or leave one example out "
        "of its training split.",
    ),
    Advice(
        "stack expects each tensor to be equal size",
        ("collate", "data"),
        "If the track's examples differ in length, pad them in its `collate(self, examples)`.",
    ),
    Advice(
        "No such file or directory",
        ("files",),
        "A relative path starts beside the file that lists it in `files`.",
    ),
    Advice(
        r"(?i)missing .*'closure'|(requires?|needs?) (a )?closure|closure (is|must be) (required|provided)",
        ("step", "optimizer"),
        "This optimizer evaluates the loss itself. In the idea, write `def step(self, run, backward): "
        "run.optimizer.step(backward)`, since `backward` is such a closure. "
        "One of a list is `run.optimizer[0]`.",
    ),
    Advice(
        SPARSE.pattern,
        ("gradients", "optimizer", "model"),
        "Pass sparse=False to the track's embeddings. Or make each gradient dense before it is used, with "
        "`weight.grad = weight.grad.to_dense()` in `gradients`.",
    ),
    Advice(
        "does not require grad",
        _LOSS,
        "A loss must come from weights that are not frozen, with no `detach()`. Evaluation runs under "
        "`no_grad`, so a model or a metric that needs gradients, as of its inputs, computes them in the "
        "track's `forward`, inside `with torch.enable_grad():`.",
    ),
    Advice(
        "backward through the graph a second time",
        _LOSS,
        "raybench back-propagates what `loss` returns, so do not call `backward()` on it. Detach any tensor "
        "that is kept from one step to the next.",
    ),
    Advice(
        r"has no attribute 'x'|too many values to unpack \(expected 2",
        ("batches",),
        "A batch is an `rb.Batch`, with `x`, `y` and `index`. Get one from `run.train[indices]`, and change "
        "it with `batch._replace(x=...)`.",
    ),
    Advice(
        "uninitialized parameter",
        ("model",),
        "A lazy module gets its weights from the model's first forward pass, which comes after the `model` "
        "hook. Give this one its sizes, or call it once where it is made.",
    ),
    Advice(
        "not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available|to be on the same device",
        ("model",),
        "raybench moves the model and the batches. Put other tensors on `run.device`.",
    ),
    Advice(
        "Double and Float|Float and Double|Found dtype Double",
        ("data",),
        "Give the data and the model one type, as with `x.float()`.",
    ),
    Advice(
        "'Run' object has no attribute '(optimizer|batch)'",
        (),
        "`run.optimizer` is set after the `model` and `optimizer` hooks, and `run.batch` at the first step.",
    ),
    Advice(
        "run.hp has no knob '(get|items|keys)'",
        (),
        "`run.hp` is no dict: write `run.hp.lr`, or `vars(run.hp)`.",
    ),
    Advice(
        "^SystemExit: 2$",
        (),
        "If this is argparse, give every argument a default: raybench imports a file as `python file.py` "
        "would run it, with no arguments.",
    ),
    Advice(
        "attempted relative import",
        (),
        "Its folder cannot be imported as a package. Name the folder as you would a Python variable, and "
        "unlike any installed package. Or import absolutely, as in `from common import LIMIT`.",
    ),
    Advice("^EOFError: EOF when reading", (), "A run has no terminal. `raybench check --pdb` gives it one."),
)

BY_CALLER = (
    Advice(
        r"'(int|float|Tensor|list|dict|NoneType)' object is not callable",
        (),
        "An attribute of `self` hides the hook of the same name, such as `step` or `loss`. Rename it.",
    ),
    Advice("`predictor` hook", ("predictor",), "Return or yield a module, such as `run.model`."),
    Advice("`fit` hook", ("fit",), "End `fit` by returning the trained module."),
    Advice("`model` hook| in initial_model$", ("model",), "Write `model` as a method that returns a module."),
    Advice(
        r"`optimizer` hook|/optim/",
        ("optimizer", "model"),
        "`optimizer` returns an optimizer of the weights, and no scheduler: a schedule is `lr_scale`.",
    ),
    Advice("`loss` hook", _LOSS, "Return one number as a tensor, as `.mean()` gives."),
    Advice(r"/rates\.py in ", ("lr_scale",), "`lr_scale` must return a number for every `progress`."),
    Advice(r"not iterable\n(?s:.*) in descend\Z", ("batches",), "`batches` must yield one epoch's batches."),
    Advice(
        r" in _draw_data$|/plugins/data\.py in ",
        ("data",),
        "`data` returns `rb.Data(train, val, test)`, and each split is `(x, y)` as tensors or arrays, or a "
        "`Dataset`. For a pandas frame, give its `to_numpy()`.",
    ),
    Advice(
        "`counted`| in counted_losses$", ("counted", *_METRIC), "`counted` returns a mask of the targets."
    ),
    Advice("further metric", ("further_metrics",), "`further_metrics` returns a dict of such tensors."),
    Advice("the track's metric| in _joined$", _METRIC, "Return a tensor with one number for each example."),
    Advice(r"/plugins/track\.py in forward$", ("model",), "Make the model fit the track's inputs."),
    Advice(
        " in batch_scores$", ("further_metrics", *_METRIC), "`further_metrics` returns a dict of tensors."
    ),
    Advice(" in summarise$", ("summarise",), "`summarise` must return one number."),
    Advice(r"/autograd/", _LOSS, "The backward pass failed. Correct how the loss is computed."),
)
"""These are for an error with no line of users' code in its traceback. They match its calls too."""


def advice_for(summary: str, calls: Sequence[traceback.FrameSummary]) -> Advice | None:
    """Return the first advice that fits an error. `calls` are given only if none is in users' code."""
    whole = "\n".join([summary, *(f"{call.filename} in {call.name}" for call in calls)])
    found = [advice for advice in BY_MESSAGE if re.search(advice.sign, summary)]
    found += [advice for advice in BY_CALLER if calls and re.search(advice.sign, whole, re.MULTILINE)]
    return next(iter(found), None)

"""These functions replace the recurrent cells that torch fuses on a GPU by operations that have rules."""

from torch import Tensor

from raybench.lanes import compat


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The last result stands for the workspace, which only the fused backward pass reads."""
    width = hidden.shape[1]
    input_gates, input_new = _biased(from_input, input_bias).split(2 * width, 1)
    hidden_gates, hidden_new = _biased(from_hidden, hidden_bias).split(2 * width, 1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, 1)
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), hidden.new_empty(0)


def lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    write, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


PLAIN_CELLS = {compat.FUSED_GRU_CELL: gru_cell, compat.FUSED_LSTM_CELL: lstm_cell}

#!/bin/sh
# Follows docs/agent-loop.md with a fixed list of edits in place of a coding agent.
# Usage: run it in a project that make_project.sh has made.
set -eu
commit() { git -c user.name=Example -c user.email=example@example.com commit --quiet --message "$1"; }
gate() {
    raybench gate --script "python train.py" --metric "val loss" --lower-is-better --timeout 600 --alpha 0.25 "$@"
}

try() {
    echo "== $1"
    sed "$2" train.py >edited && mv edited train.py
    status=0
    gate --note "$1" || status=$?
    case $status in
    0) git add --all && commit "$1" ;;
    1 | 3) git reset --quiet --hard && git clean --quiet -fd ;;
    *) exit "$status" ;;
    esac
}

git switch --quiet --create loop
gate
# An edit marked "harmless" changes a run's luck, or its rounding, and nothing that should matter.
try "harmless: another seed" 's/manual_seed([0-9]*)/manual_seed(7)/'
try "A tenth of the learning rate" 's/^LEARNING_RATE = .*/LEARNING_RATE = 0.0005/'
try "harmless: epsilon 1e-9" 's/eps=1e-[0-9]*/eps=1e-9/'
try "Twice the learning rate" 's/^LEARNING_RATE = .*/LEARNING_RATE = 0.01/'
try "ReLU for GELU" 's/nn.GELU()/nn.ReLU()/'
try "harmless: draw and drop a random number" 's/^model = GPT()/torch.rand(1); &/'
try "Mix in the previous character" \
    's/x = self.characters(tokens)$/x = (x := self.characters(tokens)) + 0.5 * F.pad(x, (0, 0, 1, -1)).flip(2)/'
try "Five heads, which do not divide the width" 's/^HEADS = .*/HEADS = 5/'
try "harmless: reverse the alphabet" 's/enumerate(sorted(set(text)))/enumerate(sorted(set(text), reverse=True))/'
try "Smaller position embeddings" 's/x + self.positions.weight/x + 0.3 * self.positions.weight/'
try "SGD for AdamW" 's/torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE.*/torch.optim.SGD(model.parameters(), lr=0.1)/'
try "harmless: LayerNorm's epsilon 1e-6" 's/nn.LayerNorm(WIDTH)/nn.LayerNorm(WIDTH, eps=1e-6)/'
try "Clip the gradient" 's/^    loss.backward()/&; nn.utils.clip_grad_norm_(model.parameters(), 1.0)/'
try "Decay the learning rate at the end" \
    's/^    optimizer.zero_grad()/&; optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 3 * (1 - step \/ STEPS) + 0.02)/'
try "harmless: a third seed" 's/manual_seed([0-9]*)/manual_seed(99)/'
try "One head" 's/^HEADS = .*/HEADS = 1/'
try "A huge learning rate" 's/^LEARNING_RATE = .*/LEARNING_RATE = 1000.0/'
try "harmless: epsilon 1e-10" 's/eps=1e-[0-9][0-9]*)$/eps=1e-10)/'
try "Beta2 of 0.95" 's/lr=LEARNING_RATE, eps/lr=LEARNING_RATE, betas=(0.9, 0.95), eps/'
try "Weight decay of 2" 's/AdamW(model.parameters(),/& weight_decay=2.0,/'
try "harmless: no bias in the queries, keys and values" 's/nn.Linear(WIDTH, 3 \* WIDTH)/nn.Linear(WIDTH, 3 * WIDTH, bias=False)/'
try "Smaller character embeddings" 's/self.characters(tokens)/0.3 * &/'
try "Smooth the labels, in the score too" 's/windows\[:, 1:\].flatten())/windows[:, 1:].flatten(), label_smoothing=0.1)/'
try "harmless: a fourth seed" 's/manual_seed([0-9]*)/manual_seed(2024)/'
raybench incumbent --measure 8 --chart progress.png

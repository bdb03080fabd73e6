#!/bin/sh
# Makes a git project of train.py in a new folder, with two ideas as branches.
# Usage: sh make_project.sh FOLDER
set -eu
here=$(cd "$(dirname "$0")" && pwd)
mkdir "$1"
cd "$1"
cp "$here/train.py" .
commit() { git -c user.name=Example -c user.email=example@example.com commit --quiet --all --message "$1"; }
git init --quiet --initial-branch main
git add train.py
commit "Train a character-level GPT"

branch() {
    git switch --quiet --create "$1" main
    sed "$3" train.py >edited && mv edited train.py
    commit "$2"
}
branch previous-character "Add half of the previous character's embedding to each" \
    's/x = self.characters(tokens)$/x = (x := self.characters(tokens)) + 0.5 * F.pad(x, (0, 0, 1, -1)).flip(2)/'
branch smaller-epsilon "Lower Adam's epsilon" 's/eps=1e-8/eps=1e-9/'
git switch --quiet main

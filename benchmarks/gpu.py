"""The cases of training.py on a GPU: a pack of lanes against a plain loop on the same GPU. Needs no Ray.

python benchmarks/gpu.py [--repeats 3] [--only tabular] [--json FILE]
"""

import sys

import torch
from training import main

from raybench.training.loop import make_cuda_repeatable

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a build of torch with CUDA.")
    make_cuda_repeatable()
    main("cuda", __doc__)

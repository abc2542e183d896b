"""Another process: answers a prompt with each model, and leaves its sequence and cache in a directory."""

import sys

import torch
from models import FAMILIES, REAL, contents, generate, make, text

import statecache
from statecache.transformers import wrap

address, directory = sys.argv[1:]
results = {}
for family in [*FAMILIES, REAL]:
    model = wrap(make(family), statecache.Client(address), timeout=60)
    output = generate(model, text(300, 1), min_new_tokens=8)
    results[family] = (output.sequences[0].tolist(), contents(output.cache))
torch.save(results, f"{directory}/results.pt")
# No drain: the end of the process has to see to that.

"""What the tests of the commands share."""

import csv
from pathlib import Path

import safetensors.numpy
import torch

from jt_stream.cli.main import main

OWN = Path(__file__).with_name("own_models.py")


def run(*arguments):
    return main(list(map(str, arguments)))


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def tensors(path):
    return {k: torch.tensor(v).double() for k, v in safetensors.numpy.load_file(path).items()}

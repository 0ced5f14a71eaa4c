"""Write a draft of random weights, which is never right: python -m benchmarks.random_draft FOLDER"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import DRAFT

if __name__ == "__main__":
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DRAFT), dtype=torch.bfloat16).save_pretrained(
        sys.argv[1]
    )
    AutoTokenizer.from_pretrained(DRAFT).save_pretrained(sys.argv[1])

"""vLLM's speeds, as JSON in a file: VLLM_PYTHON -m benchmarks.gpu.vllm_peer WORKLOAD CHECKPOINT FILE

vLLM pins its own torch and transformers, so this runs in an environment of its own, without specdec.
"""

import json
import sys
from pathlib import Path

from benchmarks.gpu.workload import WORKLOADS, measure_speeds


def main(workload_name: str, checkpoint: str, output: str) -> None:
    from vllm import LLM, SamplingParams

    workload = WORKLOADS[workload_name]
    max_length = workload.prefill_length + 1
    model = LLM(checkpoint, max_model_len=max_length, skip_tokenizer_init=True, enable_prefix_caching=False)

    def generate(prompts: list[list[int]], num_tokens: int) -> None:
        options = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False)
        model.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)

    Path(output).write_text(json.dumps(dict(measure_speeds(workload, generate, max_length))))


if __name__ == "__main__":
    main(*sys.argv[1:])

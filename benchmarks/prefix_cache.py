"""A chat's second turn, with and without the prefix cache, on a running service: python -m benchmarks.prefix_cache"""

import argparse
import time
import uuid

from benchmarks import long_text
from specdec_core.client import DEFAULT_ADDRESS, Client

NUM_CHATS = 3
DOCUMENT_CHARS = 2750  # with the template and the first answer, about 700 tokens


def first_token(client: Client, messages: list[dict[str, str]], cache_salt: str) -> tuple[float, str]:
    started_s = time.perf_counter()
    usage = client.generate(messages, max_tokens=1, cache_salt=cache_salt).usage
    elapsed_s = time.perf_counter() - started_s
    return elapsed_s, f"{elapsed_s:.2f} s ({usage.cached_tokens} of {usage.prompt_tokens} tokens cached)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default=DEFAULT_ADDRESS)
    with Client(parser.parse_args().server) as client:
        for chat in range(NUM_CHATS):
            salt = uuid.uuid4().hex
            document = long_text()[chat * DOCUMENT_CHARS :][:DOCUMENT_CHARS]
            messages = [{"role": "user", "content": f"{document}\n\nWhat is this about?"}]
            answer = client.generate(messages, max_tokens=32, cache_salt=salt).text
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Give one example."}]
            warm_s, warm = first_token(client, messages, salt)
            cold_s, cold = first_token(client, messages, uuid.uuid4().hex)
            print(f"{warm} against {cold}: {cold_s / warm_s:.1f} times sooner")


if __name__ == "__main__":
    main()

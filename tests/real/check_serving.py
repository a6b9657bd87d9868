"""`troupe serve` through the official `openai` client, beside `transformers`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import peer
import torch
import transformers
from common import command, expect

TOKENS = 48
TOPICS = (
    "tides bread glaciers chess bees violins rust maps fog tea comets knots owls ink salt kites"
)
QUESTIONS = [f"Tell me about {topic}{', please' * i}." for i, topic in enumerate(TOPICS.split())]


@dataclass
class Server:
    process: int
    port: int
    client: openai.OpenAI

    def chat(self, question: str, **settings: Any) -> Any:
        messages: Any = [{"role": "user", "content": question}]
        settings = {"temperature": 0, "max_tokens": TOKENS} | settings
        return self.client.chat.completions.create(model="any", messages=messages, **settings)

    def nodes(self) -> list[int]:
        lists = Path(f"/proc/{self.process}/task").glob("*/children")
        return [int(child) for path in lists for child in path.read_text().split()]

    def resident_mib(self) -> float:
        files = [Path(f"/proc/{process}/statm") for process in [self.process, *self.nodes()]]
        return sum(int(file.read_text().split()[1]) for file in files) * 4096 / 2**20

    def sequences(self) -> int:
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health") as response:
            return int(json.load(response)["sequences"])


@contextlib.contextmanager
def serving(model: str, flags: str = "") -> Iterator[Server]:
    line = command(f"serve --listen 127.0.0.1:0 {flags}", model=model)
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://\S+:(\d+)/v1", text) for text in process.stderr or ())
            url = next(match for match in found if match)
            client = openai.OpenAI(base_url=url[0], api_key="none", max_retries=0)
            yield Server(process.pid, int(url[1]), client)
        finally:
            process.terminate()


def greedy_answers(name: str) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answers.append(tokenizer.decode(peer.greedy(model, ids, TOKENS), skip_special_tokens=True))
    return answers


def check_greedy(name: str) -> None:
    expected = greedy_answers(name)
    with serving(name, "--stages 2") as server, ThreadPoolExecutor(len(QUESTIONS)) as pool:

        def answer(question: str, kills: bool = False) -> str:
            text = ""
            for number, chunk in enumerate(server.chat(question, stream=True)):
                text += chunk.choices[0].delta.content or ""
                if kills and number == TOKENS // 3:
                    os.kill(server.nodes()[-1], signal.SIGKILL)
            return text

        alone = [answer(question) for question in QUESTIONS]
        expect(alone == expected, f"{len(alone)} greedy answers are those of transformers")
        expect(list(pool.map(answer, QUESTIONS)) == expected, "so they are all at once")
        before = server.nodes()
        disturbed = list(pool.map(answer, QUESTIONS, [q == QUESTIONS[0] for q in QUESTIONS]))
        expect(disturbed == expected and server.nodes() != before, "and when a node is killed")


def check_client(server: Server) -> None:
    client = server.client
    listed = next(iter(client.models.list())).id
    expect(client.models.retrieve(listed).id == listed, f"the client lists {listed}")
    whole = server.chat(QUESTIONS[0])
    text = whole.choices[0].message.content
    *chunks, last = server.chat(QUESTIONS[0], stream=True, stream_options={"include_usage": True})
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    expect(streamed == text, "a stream has the whole answer's text")
    expect(last.usage.total_tokens == whole.usage.total_tokens, "and its usage")
    expect(last.usage.prompt_tokens_details.cached_tokens > 0, "and reuses its prompt")
    stop = text[40:47]
    stopped = server.chat(QUESTIONS[0], stop=[stop]).choices[0]
    expect(stopped.message.content == text[: text.index(stop)], f"it stops before {stop!r}")

    def drawn(seed: int) -> list[str]:
        made = client.completions.create(model="any", prompt="Once", temperature=1, seed=seed, n=2)
        return [choice.text for choice in made.choices]

    expect(drawn(1) == drawn(1) != drawn(5), "a seed fixes the completions")
    try:
        server.chat("word " * 20_000)
        expect(False, "a long prompt is refused")
    except openai.BadRequestError as error:
        expect(error.code == "context_length_exceeded", f"a long prompt gets {error.code}")


def misbehave(server: Server, number: int) -> None:
    """In turn: an answer, a stream and a whole answer that are left, and two bad bodies."""
    question = f"Question {number}: what comes next?"
    if number % 5 == 0:
        server.chat(question, max_tokens=2)
    elif number % 5 == 1:
        with server.chat(question, max_tokens=500, stream=True) as stream:
            next(stream), next(stream)
    else:
        good = json.dumps({"prompt": question, "max_tokens": 500})
        body = [good, good[:-9], "[" * 100_000][number % 5 - 2]
        head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall((head + body).encode())
            if body != good and b" 400 " not in connection.recv(100):
                raise RuntimeError(f"request {number} was not refused")


def check_memory(server: Server) -> None:
    # The cache grows with the most texts that have run at once, so those come first.
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        list(pool.map(server.chat, QUESTIONS))
    resident = []
    with ThreadPoolExecutor(8) as pool:
        for first in range(0, 1000, 200):
            list(pool.map(lambda number: misbehave(server, number), range(first, first + 200)))
            time.sleep(2)
            resident.append(round(server.resident_mib()))
    expect(server.sequences() == 0, "clients that have left hold no place")
    expect(resident[-1] < 1.02 * resident[0], f"after each 200 requests, {resident} MiB")


def check(name: str) -> None:
    check_greedy(name)
    with serving(name) as server:
        check_client(server)
        check_memory(server)

"""Checks what candle-finetune learns from chats, for every chat template that the installed TRL ships.

Each template gets a stand-in tokenizer of bytes and its own special tokens, and the same seeded random chats.
Every string in a chat has a word of its own, which shows where it has landed. For each chat, either the command
refuses it, or its tokens are transformers' and it learns each reply once and nothing else.
"""

import argparse
import collections
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers
from cargo import ROOT, finetune_command
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Chat = dict[str, Any]

TAG = re.compile(r"<[^<>\s'\"{}\\=+~]+>|\[/?[A-Z_]{3,}\]")
WORD = re.compile(r"w(\d+)x(\d+)x\d+w")
CONFIG = {"model_type": "llama", "vocab_size": 4000, "hidden_size": 8, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 100_000}
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": 'It\'s "a" <town>'}}}
TOOL = {"name": "weather", "description": "Größe", "parameters": PARAMETERS | {"required": ["town"]}}


def random_chat(number: int, rng: random.Random, quotes: list[str]) -> Chat:
    """A third of the chats are plain: a user and an assistant in turn, perhaps after a system."""
    is_plain, count = number % 3 == 0, itertools.count()
    messages: list[Chat] = []

    def text() -> str:
        word = f"w{number}x{len(messages)}x{next(count)}w"
        forms = ["{}", "Say {}.", " {}\n", "{}\n\nGröße: 🌊", "assistant\n{}", "[1] {} <b>", "{{{{ {} }}}}"]
        quoting = [] if is_plain else ["{0} " + rng.choice(quotes), rng.choice(quotes) + " is {0}"]
        return rng.choice(forms + quoting).format(word)

    def reply(calls: int) -> Chat:
        message: Chat = {"role": "assistant", "content": text()}
        if calls:
            arguments = [{"town": text(), "days": [1, 2.5e-7], "wet": True, "mm": 1e-6} for _ in range(calls)]
            functions = [{"name": "weather", "arguments": each} for each in arguments]
            message["tool_calls"] = [
                {"id": f"call{len(messages):03}{at:02}", "type": "function", "function": function}
                for at, function in enumerate(functions)
            ]
            message["content"] = rng.choice([None, "", "", message["content"]])
        if not is_plain and rng.random() < 0.25:
            message[rng.choice(["reasoning_content", "thinking", "reasoning"])] = text()
        elif not is_plain and not calls and rng.random() < 0.15:
            message["content"] = f"<think>\n{text().strip()}\n</think>\n\n{message['content']}"
        return message

    if rng.random() < 0.4:
        messages.append({"role": "system", "content": text()})
    has_tools = number % 3 == 1
    for _ in range(rng.randint(1, 3)):
        for _ in range(1 if is_plain or rng.random() < 0.9 else 2):
            messages.append({"role": "user", "content": text()})
        if has_tools and rng.random() < 0.7:
            messages.append(reply(rng.choice([1, 1, 2])))
            for call in messages[-1]["tool_calls"]:
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": text()})
        for _ in range(1 if is_plain or rng.random() < 0.85 else 2):
            messages.append(reply(0))
    if not is_plain and rng.random() < 0.2:
        messages.append({"role": "user", "content": text()})
    return {"messages": messages} | ({"tools": [{"type": "function", "function": TOOL}]} if has_tools else {})


def write_model(folder: Path, template: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(TAG.findall(template))))
    tokenizer: Any = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token="<|stop|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return tokenizer


@dataclass
class Example:
    ids: list[int]
    text: str
    # The start and the end of each learnt stretch of the text.
    learnt: list[tuple[int, int]]


def examples_of(command: str, folder: Path, chats: list[Chat], tokenizer: Any) -> dict[int, list[Example]]:
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    flags = "--show-batches --skip-refused --steps 1 --batch-size 100000 --held-out 0 --max-length 100000"
    arguments = [command, str(folder / "chats.jsonl"), "--model", str(folder), *flags.split()]
    run = subprocess.run(arguments, capture_output=True, text=True, check=False)
    found: dict[int, list[Example]] = collections.defaultdict(list)
    if run.returncode != 0:
        assert "every record was refused" in run.stderr, run.stderr
        return found
    batch = json.loads(run.stdout)
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        text, learnt = "", []
        for is_learnt, pairs in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] >= 0):
            start, text = len(text), text + tokenizer.decode([token for token, _ in pairs])
            learnt += [(start, len(text))] * is_learnt
        found[int(WORD.findall(text)[0][0])].append(Example(ids, text, learnt))
    return found


class Reference:
    """What transformers makes of a chat."""

    def __init__(self, tokenizer: Any, chat: Chat) -> None:
        self.tokenizer, self.messages, self.tools = tokenizer, chat["messages"], chat.get("tools")

    def texts(self, count: int, prompts: bool = False) -> list[str]:
        """The first so many messages: as they are, and with tool calls in each form that some template needs."""
        found = []
        for as_text, no_content in itertools.product([False, True], ["as given", "", None]):
            messages = json.loads(json.dumps(self.messages[:count]))
            for message in (message for message in messages if "tool_calls" in message):
                for function in (call["function"] for call in message["tool_calls"] if as_text):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
                if not message["content"] and no_content != "as given":
                    message["content"] = no_content
                elif message["content"] is None:
                    del message["content"]
            # `apply_chat_template` does the same, but leaves out a null.
            try:
                rendered, _ = transformers.utils.chat_template_utils.render_jinja_template(
                    [messages],
                    self.tools,
                    chat_template=self.tokenizer.chat_template,
                    add_generation_prompt=prompts,
                    **self.tokenizer.special_tokens_map,
                )
                found.append(rendered[0])
            except Exception:  # noqa: BLE001, S110 - a template fails in any way
                pass
            if self.tools is None:
                break
        return found

    def words(self, roles: set[str]) -> list[str]:
        chosen = [message for message in self.messages if message["role"] in roles]
        return [match[0] for match in WORD.finditer(json.dumps(chosen, ensure_ascii=False))]

    def is_printed_whole(self) -> bool:
        words = self.words({"system", "user", "assistant"})
        return any(all(word in text for word in words) for text in self.texts(len(self.messages)))


def faults_of(reference: Reference, examples: list[Example]) -> list[str]:
    faults, learnt = [], [example.text[start:end] for example in examples for start, end in example.learnt]
    words = [{match[0] for match in WORD.finditer(stretch)} for stretch in learnt]
    if sorted(itertools.chain(*words)) != sorted(reference.words({"assistant"})):
        faults.append(f"it learns {learnt}")
    for example in examples:
        last = max(int(message) for _, message in WORD.findall(example.text))
        chats = reference.texts(len(reference.messages)) + reference.texts(last + 1)
        start, end = example.learnt[-1]
        is_prompt_and_reply = example.text[:start] in reference.texts(last, True) and any(
            example.text[start:] in text for text in chats
        )
        if example.text not in chats and not is_prompt_and_reply:
            faults.append(f"it has {example.text!r}, and transformers {chats[:1]}")
        if example.ids != reference.tokenizer.encode(example.text, add_special_tokens=False):
            faults.append("its ids are not those of its text")
        for start, end in example.learnt:
            faults += faults_of_edges(reference, example.text, start, end)
    return faults


def faults_of_edges(reference: Reference, text: str, start: int, end: int) -> list[str]:
    """A stretch starts where transformers' prompt ends, and has all that its turn adds but white space."""
    numbers = [int(message) for _, message in WORD.findall(text[start:end])]
    if not numbers:
        return [f"it learns {text[start:end]!r}"]
    faults, is_tagged = [], "endgeneration" in reference.tokenizer.chat_template
    prompts = [prompt for prompt in reference.texts(min(numbers), True) if text.startswith(prompt)]
    if prompts and start != len(prompts[0]) and not is_tagged:
        faults.append(f"the prompt ends with {prompts[0][-40:]!r}, and it learns {text[start:end]!r}")
    turns = [turn for turn in reference.texts(max(numbers) + 1) if text.startswith(turn)]
    rest = turns[0][end:] if turns else ""
    if text[start:end].rstrip().endswith(">"):
        # Phi-3 ends the chat, after the turn has ended.
        rest = rest.replace(reference.tokenizer.eos_token, "")
    if rest.strip() and not any(prompt.endswith(rest) for prompt in reference.texts(min(numbers), True)):
        faults.append(f"it learns {text[start:end]!r} without {rest!r}")
    return faults


def check(command: str, path: Path, count: int, totals: collections.Counter[str]) -> list[str]:
    template, rng, faults = path.read_text(), random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = write_model(Path(folder), template)
        quotes = [
            "<|stop|>",
            *(tag for tag in sorted(set(TAG.findall(template))) if "end" in tag or "eot" in tag),
        ]
        chats = [random_chat(number, rng, quotes) for number in range(count)]
        examples = examples_of(command, Path(folder), chats, tokenizer)
    for number, chat in enumerate(chats):
        reference, kind = Reference(tokenizer, chat), ["plain", "tools", "other"][number % 3]
        own = faults_of(reference, examples[number]) if examples[number] else []
        if not examples[number] and kind == "plain" and reference.is_printed_whole():
            own = ["it is refused, and transformers prints it whole"]
        outcome = (
            "wrong" if own else ["refused", "one example", "several examples"][min(len(examples[number]), 2)]
        )
        totals[f"{kind} chats, {outcome}"] += 1
        faults += [f"{path.stem}, chat {number}: {fault}" for fault in own[:1]]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the templates of these names")
    parser.add_argument("--command", help="a built candle-finetune")
    parser.add_argument("--chats", type=int, default=24, help="for each template")
    options = parser.parse_args()
    trl = find_spec("trl")
    if trl is None or trl.origin is None:
        sys.exit("TRL is not installed; run `pip install -r tools/pytorch/requirements.txt`")
    folders = [Path(trl.origin).parent / "chat_templates", ROOT / "finetune/tests/fixtures/templates"]
    paths = [path for folder in folders for path in sorted(folder.glob("*.jinja"))]
    paths = [path for path in paths if path.stem in options.names or not options.names]
    command, faults = options.command or finetune_command(), 0
    totals: collections.Counter[str] = collections.Counter()
    for path in paths:
        for fault in check(command, path, options.chats, totals):
            print(fault, flush=True)
            faults += 1
    print(f"{len(paths)} templates", *(f"{kind}: {totals[kind]}" for kind in sorted(totals)), sep="\n")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()

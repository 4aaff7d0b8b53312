"""Has the real llama.cpp judge the GGUF files that candle-finetune reads and writes.

It checks a tiny model of each family, then each type of matrix, and then tunes SmolLM2. A gap is the largest
difference between two log-probabilities, which are the logits less a constant.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from cargo import finetune_command
from huggingface_hub import snapshot_download
from llama_cpp import LlamaCpp, Messages
from llama_cpp_cases import CASES, CORPUS, SIZES, TEXTS, VOCAB_SIZE, Case
from torch import Tensor

# llama.cpp looks Gemma's activation up in a table of f16 values.
TOLERANCE, GEMMA_TOLERANCE, LOSS_TOLERANCE = 2e-4, 1e-2, 1e-5
TYPES = ["f16", "bf16", "q8_0", "q6_k", "q5_k", "q5_1", "q5_0", "q4_k", "q4_1", "q4_0", "q3_k", "q2_k"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "Who keeps the lighthouse?", "Old Marrow keeps it, with her three geese."


def asking(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def write_lines(path: Path, records: list[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path: Path, questions: list[str]) -> Path:
    reply = [{"role": "assistant", "content": ANSWER}]
    return write_lines(path, [{"messages": asking(question) + reply} for question in questions])


def gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


@torch.no_grad()
def log_probs_in_transformers(prompts: list[list[int]], checkpoint: Path) -> Tensor:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager")
    return torch.stack([model(torch.tensor([ids])).logits[0, -1].log_softmax(0) for ids in prompts])


def beginnings(prompts: list[list[int]], step: int) -> list[list[int]]:
    return [prompt[:length] for prompt in prompts for length in range(len(prompt), 9, -step)]


@dataclass
class Judge:
    command: str
    llama: LlamaCpp
    folder: Path = Path()
    failures: list[str] = field(default_factory=list)

    def expect(self, holds: bool, claim: str) -> None:
        print(f"  {'ok' if holds else 'FAILED'}: {claim}", flush=True)
        self.failures += [] if holds else [claim]

    def run(self, *arguments: object) -> bytes:
        done = subprocess.run([self.command, *map(str, arguments)], capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        return done.stdout

    def export(self, model: Path, name: str, *flags: str) -> Path:
        self.run("export", model, path := self.folder / f"{name}.gguf", *flags)
        return path

    def train(self, data: Path, model: Path, flags: str) -> tuple[Path, float, float]:
        """The run's folder, and the loss of the data before and after."""
        output = Path(tempfile.mkdtemp(dir=self.folder))
        flags += " --precision f32"
        self.run(data, "--model", model, "--output", output, "--held-out-file", data, *flags.split())
        lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
        first, *_, last = [line["held_out_loss"] for line in lines if "held_out_loss" in line]
        return output, first, last

    def prompts(self, model: Path) -> list[list[int]]:
        """Our tokens of the chats about TEXTS, up to each reply."""
        chats = write_chats(self.folder / "chats.jsonl", TEXTS)
        batch = json.loads(
            self.run(chats, "--model", model, *["--show-batches", "--steps", "1", "--held-out", "0"])
        )
        pairs = zip(batch["input_ids"], batch["labels"])
        return sorted(ids[: [label >= 0 for label in labels].index(True)] for ids, labels in pairs)

    def expect_same_tokens(self, source: Path, file: Path) -> list[list[int]]:
        with self.llama.serve(file) as server:
            theirs = sorted(server.tokens(asking(text)) for text in TEXTS)
        same = self.prompts(source) == theirs == self.prompts(file)
        self.expect(same, f"the same {sum(map(len, theirs))} tokens from the source, the file and llama.cpp")
        return theirs

    def log_probs(self, prompts: list[list[int]], model: Path, adapter: Path | None = None) -> Tensor:
        with self.llama.serve(model, adapter) as server:
            return torch.stack([server.log_probs(prompt, VOCAB_SIZE) for prompt in prompts])

    def check_family(self, case: Case) -> None:
        case.write(base := self.folder / "base", SIZES)
        tolerance = GEMMA_TOLERANCE if "Gemma" in case.reference else TOLERANCE
        # On chats the rows of some tokens train too, which an adapter's file cannot hold for a tied head.
        completions = [{"prompt": text, "completion": CORPUS[0][400:500]} for text in TEXTS]
        data = self.folder / "data.jsonl"
        data = write_lines(data, completions) if case.is_tied() else write_chats(data, TEXTS)
        recipe = "--lora 4 --steps 2 --lr 0.005 --schedule constant"
        run, _, loss = self.train(data, base, recipe)
        plain, merged = (self.export(path, path.name, "--quantize", "f32") for path in (base, run))
        prompts = beginnings(self.expect_same_tokens(base, merged), 8)

        ours = log_probs_in_transformers(prompts, run / "step-2")
        effect = gap(ours, self.log_probs(prompts, plain))
        self.expect(effect > 30 * tolerance, f"the adapter makes a gap of {effect:.1e}")
        rows = json.loads((run / "step-2/adapter_config.json").read_text())["trainable_token_indices"]
        self.expect(bool(rows) != case.is_tied(), f"it trains the rows of {list(rows or [])}")
        found = gap(ours, self.log_probs(prompts, merged))
        self.expect(found < tolerance, f"the merged model has a gap of {found:.1e}")
        found = gap(ours, self.log_probs(prompts, plain, self.export(run, "adapter", "--adapter")))
        self.expect(found < tolerance, f"the base with the adapter has a gap of {found:.1e}")
        run, again, _ = self.train(data, merged, "--steps 1")
        found = abs(again / loss - 1)
        self.expect(found < LOSS_TOLERANCE, f"read back, its loss differs by {found:.1e}")
        theirs = self.log_probs(prompts, self.export(run, "full", "--quantize", "f32"))
        found = gap(log_probs_in_transformers(prompts, run / "step-1"), theirs)
        self.expect(found < tolerance, f"tuned in full from that file, it has a gap of {found:.1e}")

        # llama.cpp rounds the inputs of a quantized matrix, so its own f32 copy of that is the measure.
        small = self.llama.quantize(plain, self.folder / "small.gguf", "Q4_K_M")
        wide = self.llama.quantize(small, self.folder / "wide.gguf", "F32", "--allow-requantize")
        run, loss, _ = self.train(data, small, recipe)
        found = abs(self.train(data, wide, "--steps 1")[1] / loss - 1)
        self.expect(found < LOSS_TOLERANCE, f"the loss of its Q4_K_M file differs by {found:.1e}")
        merged = self.export(run, "merged", "--quantize", "f32")
        adapted = self.log_probs(prompts, wide, self.export(run, "adapter", "--adapter"))
        found = gap(self.log_probs(prompts, merged), adapted)
        self.expect(found < tolerance, f"an adapter for that file has a gap of {found:.1e} to its merge")

    def check_types(self) -> None:
        CASES["llama-tied"].write(base := self.folder / "base", SIZES)
        exact, prompts = self.export(base, "exact", "--quantize", "f32"), beginnings(self.prompts(base), 1)
        wanted = self.log_probs(prompts, exact)
        for kind in TYPES:
            head = ["--token-embedding-type", "q6_k"] if kind[:2] in ("q2", "q3", "q4", "q5") else []
            theirs = self.llama.quantize(exact, self.folder / "theirs.gguf", kind.upper(), "--pure", *head)
            files = [self.export(base, "ours", "--quantize", kind), theirs]
            own, other = (float((self.log_probs(prompts, file) - wanted).std()) for file in files)
            self.expect(
                own < 1.25 * other, f"{kind} has an error of {own:.1e}, and llama-quantize's {other:.1e}"
            )

    def check_smollm2(self) -> None:
        base = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
        plain = self.export(base, "plain")
        self.expect_same_tokens(base, plain)
        small = self.llama.quantize(plain, self.folder / "small.gguf", "Q4_K_M")
        data, recipe = write_chats(self.folder / "data.jsonl", [QUESTION]), "--lora 16 --steps 12 --lr 0.001"
        runs = [self.train(data, model, recipe)[0] for model in (base, small)]
        for name, model, adapter in [
            ("the Q4_K_M file alone", small, None),
            ("tuned and merged in q8_0", self.export(runs[0], "merged", "--quantize", "q8_0"), None),
            ("the Q4_K_M file with its adapter", small, self.export(runs[1], "adapter", "--adapter")),
        ]:
            with self.llama.serve(model, adapter) as server:
                reply, has_stopped = server.reply(asking(QUESTION))
            is_tuned = model != small or adapter is not None
            self.expect((reply == ANSWER and has_stopped) == is_tuned, f"{name} replies {reply[:60]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with llama-server and llama-quantize")
    parser.add_argument("--command", help="a built candle-finetune")
    parser.add_argument("--only", nargs="+", choices=[*CASES, "types", "smollm2"])
    options = parser.parse_args()
    judge = Judge(options.command or finetune_command(), LlamaCpp(options.programs))
    transformers.logging.disable_progress_bar()
    for name in options.only or [*CASES, "types", "smollm2"]:
        print(name)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            judge.folder = Path(folder)
            if name in CASES:
                judge.check_family(CASES[name])
            else:
                (judge.check_types if name == "types" else judge.check_smollm2)()
    sys.exit(f"{len(judge.failures)} checks have failed" if judge.failures else 0)


if __name__ == "__main__":
    main()

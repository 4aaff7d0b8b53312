"""Compares `candle-finetune chat` and the folders of `export` with transformers, PEFT and sentence-transformers."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
from cargo import ROOT, build
from make_export_fixtures import adapted
from peft import PeftModel
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Write 'good morning' in Japanese, with an emoji.", "And what is the tide?"]
CLASSIFIERS = [
    (MINI_LM, ["query", "value"], ["pooler"]),
    ("google-bert/bert-base-uncased", ["query"], []),
    ("distilbert/distilbert-base-uncased", ["q_lin"], ["pre_classifier"]),
    ("FacebookAI/roberta-base", ["value"], []),
    ("sentence-transformers/all-mpnet-base-v2", ["q"], []),
]


def run(*words: str | Path, typed: str = "") -> str:
    return subprocess.run(words, input=typed, stdout=subprocess.PIPE, text=True, check=True).stdout


def require_close(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    gap = ((ours - theirs).abs().max() / theirs.abs().max()).item()
    print(f"{name}: a gap of {gap:.0e} of the largest output")
    assert gap < 1e-4


def check_chat(command: str, folder: Path) -> None:
    data = ROOT / "finetune/tests/fixtures/runs/chats.jsonl"
    run(command, data, "--model", CHAT_MODEL, "--lora", "4", "--steps", "4", "--output", folder / "run")
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder / "run/step-4")

    def replies() -> list[str]:
        messages = [{"role": "system", "content": "Be brief."}]
        for text in TEXTS:
            messages.append({"role": "user", "content": text})
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=40, repetition_penalty=1.1)
            reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
            messages.append({"role": "assistant", "content": reply})
        return [message["content"] for message in messages[2::2]]

    tuned = replies()
    with model.disable_adapter():
        expected = "".join(f"tuned: {one}\nbase:  {other}\n" for one, other in zip(tuned, replies()))
    flags = ["--compare", "--system", "Be brief.", "--max-tokens", "40", "--repetition-penalty", "1.1"]
    printed = run(command, "chat", folder / "run", *flags, typed="\n".join(TEXTS))
    print(printed)
    assert printed == expected, expected

    run(command, "export", folder / "run", folder / "half")
    assert AutoModelForCausalLM.from_pretrained(folder / "half").dtype == torch.bfloat16
    run(command, "export", folder / "run", folder / "merged", "--dtype", "f32")
    inputs = AutoTokenizer.from_pretrained(folder / "merged")(TEXTS[0], return_tensors="pt")
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    require_close(CHAT_MODEL, merged(**inputs).logits, model(**inputs).logits)


def check_classifier(command: str, folder: Path, name: str, targets: list[str], whole: list[str]) -> None:
    model = adapted(name, "SEQ_CLS", targets, whole, folder / "adapter")
    run(command, "export", folder / "adapter", folder / "merged")
    merged, report = AutoModelForSequenceClassification.from_pretrained(
        folder / "merged", output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = AutoTokenizer.from_pretrained(folder / "merged")(TEXTS, padding=True, return_tensors="pt")
    require_close(name, merged(**inputs).logits, model(**inputs).logits)
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


def check_embedder(command: str, folder: Path) -> None:
    model = adapted(MINI_LM, "FEATURE_EXTRACTION", ["query"], [], folder / "adapter")
    run(command, "export", folder / "adapter", folder / "merged")
    inputs = AutoTokenizer.from_pretrained(MINI_LM)(TEXTS[0], return_tensors="pt")
    theirs = torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(1))
    ours = SentenceTransformer(str(folder / "merged")).encode(TEXTS[:1], convert_to_tensor=True)
    require_close(f"{MINI_LM} as an embedder", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", help="a built candle-finetune")
    command = parser.parse_args().command or build(["--package", "candle-finetune"])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for case in CLASSIFIERS:
        with tempfile.TemporaryDirectory() as name:
            check_classifier(command, Path(name), *case)
    for check in [check_embedder, check_chat]:
        with tempfile.TemporaryDirectory() as name:
            check(command, Path(name))


if __name__ == "__main__":
    main()

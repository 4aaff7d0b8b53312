"""Writes finetune/tests/fixtures/formats: the same records as pyarrow, datasets and pandas save them."""

import datetime
import decimal
import json
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from cargo import ROOT

FOLDER = ROOT / "finetune/tests/fixtures/formats"
PAIRS = [
    {"prompt": "Tide, in French?", "completion": " marée"},
    {"prompt": '"Ebb" means', "completion": ' "fall"; not\t"rise"'},
    {"prompt": "Two lines:\n", "completion": "one\ntwo 🌊"},
    {"prompt": "1 + 1 =", "completion": "2"},
]


def calling(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": turns}


# Parquet gives each turn the keys of all turns, and each call the arguments of both.
CHATS = [
    {
        "messages": [
            {"role": "user", "content": "One?"},
            {"role": "assistant", "content": "Wrong.", "weight": 0},
            {"role": "user", "content": "Again?"},
            {"role": "assistant", "content": "Right."},
        ]
    },
    calling("weather", {"town": "Oslo", "days": [1, 2]}),
    calling("tide", {"height": 1.5}),
]


def write_parquet(name: str, table: pa.Table, **options: Any) -> None:
    pq.write_table(table, FOLDER / f"{name}.parquet", store_schema=False, write_statistics=False, **options)


def write_same_records() -> None:
    for name, records in [("pairs", PAIRS), ("chats", CHATS)]:
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    pairs = pa.Table.from_pylist(PAIRS)
    for codec in ["snappy", "gzip", "lz4", "brotli"]:
        write_parquet(f"pairs-{codec}", pairs, compression=codec, row_group_size=3)
    write_parquet("pairs-zstd", pairs, compression="zstd", data_page_version="2.0", use_dictionary=False)
    others = {
        "when": [datetime.datetime(2026, 1, 31)] * 4,
        "price": [decimal.Decimal("1.50")] * 4,
        "scan": [{"bytes": b"\x89PNG\xff", "path": None}] * 4,
        "nothing": [None] * 4,
    }
    write_parquet("pairs-and-others", pa.table(pairs.to_pydict() | others))
    pd.DataFrame(PAIRS).to_csv(FOLDER / "pairs.csv")
    pd.DataFrame(PAIRS).to_csv(FOLDER / "pairs.tsv", sep="\t", index=False)
    write_parquet("chats", pa.Table.from_pylist(CHATS), compression="none")
    pd.DataFrame({"messages": [json.dumps(chat["messages"]) for chat in CHATS]}).to_csv(
        FOLDER / "chats.csv", index=False
    )


def write_special_cases() -> None:
    labels = datasets.ClassLabel(names=["still", "rough"])
    features = datasets.Features({"text": datasets.Value("string"), "label": labels})
    columns = {"text": ["a", "b", "c"], "label": [1, 0, -1]}
    datasets.Dataset.from_dict(columns, features).to_parquet(FOLDER / "classes.parquet")
    write_parquet("dated-call", pa.Table.from_pylist([calling("tide", {"day": datetime.date(2026, 1, 31)})]))
    # A megabyte that is stored once for 2,000 rows, and one that is stored once for 70 items of one cell.
    repeated = pa.DictionaryArray.from_arrays(pa.array([0] * 2000), pa.array(["a" * 2**20]))
    write_parquet("many-repeats", pa.table({"text": repeated}), compression="zstd")
    cells = pa.ListArray.from_arrays(pa.array([0, 1, 71]), repeated[:71])
    padding = {"padding": ["".join(map(str, range(4000))), ""]}
    write_parquet(
        "large-cell", pa.table({"text": cells} | padding), compression={"text.list.element": "zstd"}
    )
    write_parquet("large-page", pa.table({"text": ["a" * 2**27]}), compression="zstd")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write_same_records()
    write_special_cases()

//! Tables, packed files, folders, mapped columns, and the records of ShareGPT and Alpaca.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_finetune::data::{Dataset, Files};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::support::*;

fn sample(name: &str) -> PathBuf {
    fixture(&format!("formats/{name}"))
}

fn bytes_of(name: &str) -> Vec<u8> {
    fs::read(sample(name)).unwrap()
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    read_with(&encoder_named("llama3"), name, bytes, 1000)
}

fn read_mapped(paths: &[PathBuf], columns: &[(&str, &str)], skips: bool) -> Result<Dataset> {
    let columns = Vec::from_iter(columns.iter().map(|&(key, column)| (key.into(), column.into())));
    Dataset::read_files(&Files::new(paths)?.with_columns(&columns)?, &encoder(None), 1000, skips)
}

/// The text of each example, without the tokens that start and end it.
fn texts(dataset: Result<Dataset>) -> Vec<String> {
    let (dataset, encoder) = (dataset.unwrap(), encoder(None));
    let text = |tokens: Vec<u32>| encoder.decode(&tokens[1..tokens.len() - 1]).unwrap();
    dataset.examples().map(|example| text(example.tokens())).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn write(folder: &Path, name: &str, text: &str) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path
}

#[test]
fn the_same_records_give_the_same_tokens_in_every_format() -> Result<()> {
    let pairs =
        ["snappy", "gzip", "lz4", "zstd", "and-others"].map(|end| format!("pairs-{end}.parquet"));
    let others = ["pairs.csv", "pairs.tsv", "pairs.jsonl", "chats.csv", "chats.parquet"];
    for name in pairs.iter().map(String::as_str).chain(others) {
        let expected = read("a.jsonl", bytes_of(&format!("{}.jsonl", &name[..5])))?.fingerprint();
        let bytes = bytes_of(name);
        assert_eq!(read(name, &bytes)?.fingerprint(), expected, "{name}");
        if !name.ends_with("parquet") {
            // As bgzip and `cat` make them, it has several members.
            let packed = bytes.chunks(50).flat_map(gzip).collect::<Vec<_>>();
            assert_eq!(read(&format!("{name}.gz"), packed)?.fingerprint(), expected, "{name}");
        }
        if name != "chats.csv" {
            assert_eq!(read("stdin", &bytes)?.fingerprint(), expected, "{name} with no extension");
        }
    }
    assert_eq!(texts(read("story.txt.gz", gzip(b"Once,\r\nupon"))), ["Once,\nupon"]);
    Ok(())
}

#[test]
fn tables_as_spreadsheets_save_them_give_the_same_texts() {
    for table in [
        "id,text\n1,\"a, b\"\n2,\"c\n\"\"d\"\"\"",
        "\u{feff}\"ID\", Text \r\n1,\"a, b\"\r\n2,\"c\r\n\"\"d\"\"\"\r\n",
        "id,text\r1,\"a, b\"\r2,\"c\r\"\"d\"\"\"\r",
        "id;text\n1;a, b\n2;\"c\n\"\"d\"\"\"\n",
        "id\ttext\n1\ta, b\n2\t\"c\n\"\"d\"\"\"\n",
        "sep=;\ntext\na, b\n\"c\n\"\"d\"\"\"\n",
        "\n,,,\nid,text,,\n1,\"a, b\",,\n,,,\n\n2,\"c\n\"\"d\"\"\"\n, ,,",
        "id,text\n1,\"a, b\"\n\u{feff}id,text\n2,\"c\n\"\"d\"\"\"\n",
    ] {
        assert_eq!(texts(read("a.csv", table)), ["a, b", "c\n\"d\""], "{table:?}");
    }
    // GLUE's files have quotes that enclose nothing.
    for lines in
        [["\"a\"", "\" b , he said", "c \""], ["say \"a\"", "\"b\"", "c"], ["\"a", "b", "c"]]
    {
        let rows = lines.map(|line| format!("{line}\t1\n")).concat();
        assert_eq!(texts(read("a.tsv", format!("text\tid\n{rows}"))), lines);
    }
}

#[test]
fn a_bad_table_is_named_by_its_line_and_cause() {
    for (table, cause) in [
        (&b"id,text\n1,\"a\nb\"\n\n2,\"c\n3,d\n"[..], "a.csv, line 5: a cell starts with a quote"),
        (b"id,text\r\n1,\"a\r\n2,\"b\"\r\n", "line 2: a cell starts with a quote"),
        (b"id,text\r1,a\r2,b, c\r", "line 3: cell 3 of the row has no column"),
        (b"id,text,\n1,a, b\n", "line 2: cell 3 of the row has no column"),
        (b"id,text\n1,a\nb\n", "line 3: the row has only 1 of 2 cells"),
        (b"id, text\n1, a\n", "line 2: the row and the header have a space after each delimiter"),
        (b"My texts,\nid,text\n1,a\n", "no title above it"),
        (b"text,Text\na,b\n", "line 1: the header has two columns named \"text\""),
        (b"id,text\n1,\n", "line 2: text is null or empty"),
        (b"text\na\ncaf\xe9\n", "line 3: it is not UTF-8"),
        (b"\xff\xfet\0e\0", "UTF-16"),
        (b"question,answer\na,b\n", "--column"),
        (b"prompt,completion\n[{'role': 'user'}],[{'role': 'assistant'}]\n", "json.dumps"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ] {
        assert_error(read("a.csv", table), cause);
    }
}

#[test]
fn parquet_gives_the_names_of_classes_and_refuses_what_it_cannot_spell() -> Result<()> {
    let classes = [sample("classes.parquet")];
    assert_eq!(texts(read_mapped(&classes, &[("text", "label")], true)), ["rough", "still"]);
    assert_error(
        read_mapped(&classes, &[("text", "label")], false),
        "parquet, row 3: text is null",
    );
    let others = [sample("pairs-and-others.parquet")];
    assert_error(read_mapped(&others, &[("prompt", "when")], false), "row 1: prompt is a bytes");
    assert_error(read("a.parquet", bytes_of("dated-call.parquet")), "tool_calls holds a date");
    assert_error(read("a.parquet", bytes_of("pairs-brotli.parquet")), "compressed with BROTLI");
    Ok(())
}

#[test]
fn a_damaged_file_is_an_error_and_never_a_panic() -> Result<()> {
    let (whole, encoder) = (bytes_of("chats.parquet"), encoder_named("llama3"));
    assert_error(read("a.parquet", &whole[..whole.len() / 2]), "damaged or cut short");
    assert_error(read("a.parquet", "<html>"), "does not start as a Parquet file");
    // Parquet has no checksums by default, so a changed byte may go unnoticed.
    for at in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << (at % 8);
        drop(read_with(&encoder, "a.parquet", damaged, 1000));
    }
    let packed = gzip(&bytes_of("pairs.jsonl"));
    assert_error(read("a.jsonl.gz", &packed[..packed.len() - 1]), "damaged or cut short");
    Ok(())
}

#[test]
fn a_file_or_a_record_past_the_limits_is_refused() {
    assert_error(read("a.txt.gz", gzip(&[b'a'; 1 << 20]).repeat(1000)), "plus 200 times its size");
    for name in ["many-repeats.parquet", "large-page.parquet"] {
        assert_error(read(name, bytes_of(name)), "plus 1000 times its size");
    }
    let cause = "the record has more than 64 MiB";
    assert_error(read("a.parquet", bytes_of("large-cell.parquet")), &format!("row 2: {cause}"));
    let long = "a".repeat(64 << 20);
    assert_error(read("a.csv", format!("text\n\"{long}")), &format!("line 2: {cause}"));
    assert_error(read("a.json", format!("{{\"text\": \"{long}\"}}")), &format!("line 1: {cause}"));
}

#[test]
fn a_folder_gives_its_data_in_order_unless_it_mixes_splits_or_kinds() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (root, paths) = (folder.path(), [folder.path().to_owned()]);
    for name in ["README.md", "LICENSE", "dataset_info.json", ".cache/a.csv", "._b.csv"] {
        write(root, name, "text\naside");
    }
    assert_error(Files::new(&paths), "no data files");
    let last = write(root, "train-2.csv", "text\nc");
    write(root, "train-1.jsonl", r#"{"text": "b"}"#);
    let first = write(root, "latest/a.tsv", "text\na");
    assert_eq!(texts(read_mapped(&paths, &[], false)), ["a", "b", "c"]);
    assert_eq!(texts(read_mapped(&[last, first], &[], false)), ["c", "a"]);
    for (name, text, cause) in [
        (
            "test-00000-of-00001.csv",
            "text\nd",
            "validation or test data, such as test-00000-of-00001.csv",
        ),
        ("notes.txt", "Mine.", "the folder has notes.txt"),
        ("train-3.csv", "text,id\nd,1\n,2", "train-3.csv, line 3: "),
    ] {
        let path = write(root, name, text);
        assert_error(read_mapped(&paths, &[], false), cause);
        fs::remove_file(path)?;
    }
    Ok(())
}

#[test]
fn columns_are_renamed_replaced_and_dropped() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let table = [write(folder.path(), "a.csv", "Question,text,label\nq,t,1\n")];
    let with = |columns: &[_]| read_mapped(&table, columns, false);
    assert_eq!(texts(with(&[("ignore", "label")])), ["t"]);
    assert_eq!(texts(with(&[("text", "Question"), ("ignore", "label")])), ["q"]);
    assert_eq!(texts(with(&[("prompt", "text"), ("completion", "label")])), ["t1"]);
    assert_error(with(&[("text", "answer")]), r#"its columns are ["question", "text", "label"]"#);
    assert_error(with(&[("question", "text")]), "expected KEY=COLUMN");
    assert_error(with(&[("text", "label"), ("text", "text")]), "twice");
    let sparse = [write(folder.path(), "a.jsonl", r#"{"text": "a"} {"text": "b", "label": 1}"#)];
    assert_eq!(texts(read_mapped(&sparse, &[("ignore", "label")], false)), ["a", "b"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_pipe_can_be_read_more_than_once() -> Result<()> {
    use std::os::fd::AsRawFd;

    let (reader, mut writer) = std::io::pipe()?;
    writer.write_all(br#"{"line": "a"}"#)?;
    drop(writer);
    let pipe = [format!("/dev/fd/{}", reader.as_raw_fd()).into()];
    assert_eq!(texts(read_mapped(&pipe, &[("text", "line")], false)), ["a"]);
    Ok(())
}

#[test]
fn sharegpt_and_alpaca_teach_what_the_same_messages_do() -> Result<()> {
    let encoder = encoder_named("llama3");
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let said = |from: &str, value: &str| json!({ "from": from, "value": value });
    let function = json!({ "name": "tide", "arguments": { "port": "Oslo" } });
    let call = json!({ "role": "assistant", "tool_calls": [{ "type": "function", "function": function }] });
    for (record, messages) in [
        (
            json!({ "conversations": [
                said("system", "S"), said("human", "A"), { "from": "gpt", "value": "B", "weight": 0 },
                turn("user", "C"), said("function_call", &function.to_string()), said("observation", "D"), said("gpt", "E"),
            ] }),
            json!([
                turn("system", "S"), turn("user", "A"), { "role": "assistant", "content": "B", "weight": 0 },
                turn("user", "C"), call, turn("tool", "D"), turn("assistant", "E"),
            ]),
        ),
        (
            json!({ "instruction": "A", "input": "", "output": "B" }),
            json!([turn("user", "A"), turn("assistant", "B")]),
        ),
        (
            json!({ "system": "S", "history": [["A", "B"]], "instruction": "C", "input": "D", "output": "E" }),
            json!([
                turn("system", "S"),
                turn("user", "A"),
                turn("assistant", "B"),
                turn("user", "C\n\nD"),
                turn("assistant", "E"),
            ]),
        ),
    ] {
        assert_eq!(
            lessons(&encoder, &record)?,
            lessons(&encoder, &json!({ "messages": messages }))?
        );
    }
    let with_text = json!({ "instruction": "A", "input": "", "output": "B", "text": "C" });
    assert_eq!(lessons(&encoder, &with_text)?, ["<s>⟦C</s>⟧"]);
    for (record, cause) in [
        (json!({ "conversations": [said("narrator", "A")] }), "message 1: from is \"narrator\""),
        (json!({ "conversations": [said("function_call", "tide()")] }), "not valid JSON"),
        (json!({ "instruction": "A", "output": "" }), "output is empty"),
        (json!({ "instruction": "A", "output": "B", "history": ["CD"] }), "not a pair"),
    ] {
        assert_error(lessons(&encoder, &record), cause);
    }
    Ok(())
}

//! Files, records and batches.

use std::num::NonZeroUsize;

use anyhow::Result;
use candle_core::Device;
use candle_finetune::data::{Batch, Batches, Dataset};
use serde_json::json;

use crate::support::*;

/// With a template that prints every chat of the fixture.
fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Dataset> {
    read_with(&encoder_named("llama3"), name, bytes, 1000)
}

/// The text of the tokens that count, in each example.
fn learnt(dataset: &Dataset) -> Vec<String> {
    let counted = |labels: Vec<i64>| {
        labels.into_iter().filter_map(|label| label.try_into().ok()).collect::<Vec<_>>()
    };
    let encoder = encoder(None);
    dataset.examples().map(|example| encoder.decode(&counted(example.labels())).unwrap()).collect()
}

#[test]
fn every_example_has_one_start_token() -> Result<()> {
    let encoder = encoder(None);
    assert_eq!(lessons(&encoder, &json!({ "text": "<s>A</s>" }))?, ["<s>⟦A</s>⟧"]);
    assert_eq!(
        lessons(&encoder, &json!({ "prompt": "<s>A", "completion": "B" }))?,
        ["<s>A⟦B</s>⟧"]
    );
    let pieces = read_with(&encoder, "story.txt", "ABCDE", 3)?;
    let texts = pieces.examples().map(|example| encoder.decode(&example.tokens()));
    assert_eq!(texts.collect::<Result<Vec<_>>>()?, ["<s>AB", "<s>CD", "<s>E</s>"]);
    Ok(())
}

#[test]
fn each_kind_of_record_teaches_what_it_should() -> Result<()> {
    let turns = |question, reply| {
        format!(
            r#"{{"role": "user", "content": "{question}"}}, {{"role": "assistant", "content": {reply}}}"#
        )
    };
    let (first, second) = (turns("a", r#""b""#), turns("c", r#"[{"type": "text", "text": "d"}]"#));
    let records = format!(
        r#"{{"text": "All of it."}} {{"text": " ", "messages": null}} {{"prompt": "Q:", "completion": " A"}}
        {{"prompt": [{first}], "completion": [{second}]}} {{"messages": [{first}, {second}]}}"#
    );
    let dataset = read_with(&encoder(None), "data.jsonl", &records, 1000)?;
    assert_eq!(
        learnt(&dataset),
        ["All of it.</s>", " A</s>", "d<|im_end|>", "b<|im_end|>d<|im_end|>"]
    );
    assert_eq!((dataset.left_out, dataset.examples().next().unwrap().tokens()[0]), (1, 0));
    // With no token to end a turn, all that the turn adds counts.
    let bare = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
    assert_eq!(learnt(&read_with(&encoder(Some(bare)), "data.jsonl", &records, 1000)?)[3], "b;d;");
    Ok(())
}

#[test]
fn files_as_people_save_them_give_the_same_examples() -> Result<()> {
    let clean = text_of("chats.jsonl");
    let lines: Vec<&str> = clean.lines().collect();
    let expected = read("data.jsonl", &clean)?.fingerprint();
    for (name, variant) in [
        ("data.jsonl", format!("\u{feff}\r\n{}", lines.join("\r\n\r\n"))),
        ("data.jsonl", lines.join("\n\u{feff}")),
        ("data.jsonl", clean.replace(r#"{"messages""#, r#"{"id": 7, "text": null, "messages""#)),
        (
            "data.jsonl",
            clean.replace(r#"{"role": "user""#, r#"{"tool_calls": null, "role": "user""#),
        ),
        ("data.json", format!("[\n  {}\n]", lines.join(",\n  ").replace(r#"", ""#, "\",\n    \""))),
        ("DATA.txt", clean.clone()),
    ] {
        assert_eq!(read(name, &variant)?.fingerprint(), expected, "{variant}");
    }
    let story = read("story.txt", "[1] One.\n\n{Two}.\n")?;
    assert_eq!(learnt(&story), ["[1] One.\n\n{Two}.\n</s>"]);
    assert_eq!(
        read("story", "\u{feff}[1] One.\r\n\r\n{Two}.\r")?.fingerprint(),
        story.fingerprint()
    );
    Ok(())
}

#[test]
fn a_bad_record_is_named_by_its_line() {
    let message = |name, bytes: &[u8]| format!("{:#}", read(name, bytes).unwrap_err());
    for (record, cause) in [
        (&br#"{"text": "cut"#[..], "not valid JSON"),
        (br#"{"text": "a""#, "not valid JSON"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
        (br#"{"text": 3}"#, "text is a number"),
        (br#"{"question": "a"}"#, r#"the keys ["question"]"#),
        (br#"{"prompt": "a"}"#, "expected text, or prompt and completion"),
        (br#"{"prompt": "a", "completion": null}"#, "completion is null"),
        (br#"{"messages": "a"}"#, "expected a list"),
        (br#"{"messages": []}"#, "no assistant message"),
        (br#"{"messages": [{"role": "gpt", "content": "a"}]}"#, r#"message 1: role is "gpt""#),
        (br#"{"messages": [{"role": "assistant"}]}"#, "no content"),
        (b"plain", "expected a JSON object"),
    ] {
        let good = b"{\"text\": \"a\"}\r\n\n";
        let message = message("data.jsonl", &[good, record, b"\n", good].concat());
        assert!(message.contains("line 3: ") && message.contains(cause), "{message}");
    }
    for (name, bytes, cause) in [
        ("a.txt", &b"a\ncaf\xe9"[..], "line 2: it is not UTF-8"),
        ("a.jsonl", b"\xff\xfe{\0", "save it as UTF-8"),
        ("a.txt", b" \r\n", "it is empty"),
        ("a.json", b"[]", "it is empty"),
        ("a.json", br#"[{"text": "a"},"#, "ends before the closing ]"),
        (
            "a.txt",
            b"{'text': 'a'}\n{'text': 'b'}",
            "line 1: the record that starts here is not valid JSON",
        ),
        ("a.txt", b"# chats\n{\"text\": \"a\"}\n", "line 1: it has '#', expected a JSON object"),
        ("a.csv", b"prompt,completion", "it is empty"),
    ] {
        assert!(message(name, bytes).contains(cause), "{}", message(name, bytes));
    }
    let late_system = r#"{"messages": [{"role": "assistant", "content": ""}, {"role": "system", "content": ""}]}"#;
    let llama = encoder(Some(&text_of("templates/llama3.jinja")));
    let refusal = format!("{:#}", read_with(&llama, "a.jsonl", late_system, 1000).unwrap_err());
    assert!(refusal.contains("line 1: ") && refusal.contains("must come first"), "{refusal}");
}

#[test]
fn a_long_text_is_split_whole_and_a_long_chat_is_cut_and_counted() -> Result<()> {
    // The second has no space to cut at, and several bytes to a character.
    for text in ["The sea, rising and falling.\n".repeat(5000), "大きい🌊\r\n".repeat(9000)] {
        let dataset = read("story.txt", &text)?;
        let labels = dataset
            .examples()
            .flat_map(|example| example.labels())
            .filter_map(|label| label.try_into().ok());
        assert_eq!(
            encoder(None).decode(&labels.collect::<Vec<_>>())?,
            text.replace('\r', "") + "</s>"
        );
        assert!(dataset.examples().all(|example| example.tokens().len() <= 1000));
    }
    let (whole, cut) = (
        read("a.jsonl", text_of("chats.jsonl"))?,
        read_with(&encoder_named("llama3"), "a.jsonl", text_of("chats.jsonl"), 60)?,
    );
    assert_eq!(
        cut.too_long,
        whole.examples().filter(|example| example.tokens().len() > 60).count()
    );
    assert!(
        cut.left_out > 0 && cut.left_out < cut.too_long && cut.len() + cut.left_out == whole.len()
    );
    Ok(())
}

#[test]
fn each_epoch_has_every_example_once_in_a_new_order_with_little_padding() -> Result<()> {
    let records: String = (0..403)
        .map(|at| format!("{{\"text\": \"{at:03}{}\"}}\n", "z".repeat(at * 37 % 200)))
        .collect();
    let mut dataset = read("a.jsonl", records)?;
    let held_out = dataset.split_off(3, 0);
    let epoch = |number: usize, seed| {
        let mut batches = Batches::new(&dataset, NonZeroUsize::new(8).unwrap(), seed);
        (50 * number..50 * (number + 1)).map(|at| batches.get(at)).collect::<Vec<_>>()
    };
    let [first, again, second, other] = [(0, 0), (0, 0), (1, 0), (0, 1)].map(|(number, seed)| {
        epoch(number, seed).concat().iter().map(|example| example.tokens()).collect::<Vec<_>>()
    });
    assert!(first == again && first != second && first != other);
    let all: std::collections::HashSet<_> =
        second.into_iter().chain(held_out.examples().map(|example| example.tokens())).collect();
    assert_eq!(all.len(), 403);
    let parts = epoch(0, 0)
        .into_iter()
        .flat_map(|batch| Batch::parts(batch, 1000, &Device::Cpu))
        .collect::<candle_core::Result<Vec<_>>>()?;
    let total = |of: fn(&Batch) -> usize| parts.iter().map(of).sum::<usize>() as f64;
    assert!(total(|part| part.inputs.elem_count()) < 1.05 * total(|part| part.tokens));
    assert!(parts.len() > 50 && parts.iter().all(|part| part.inputs.elem_count() <= 1000));
    Ok(())
}

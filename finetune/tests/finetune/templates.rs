//! Jinja and tokenizers as transformers has them. tools/pytorch/make_template_fixtures.py writes what it gives.

use std::fs;

use anyhow::Result;
use candle_finetune::data::Encoder;
use serde_json::{Value, json};

use crate::support::*;

const TURNS: &str = "|{% for m in messages %}{{ m.content }}</s>{% endfor %}";

#[test]
fn expressions_print_what_they_do_in_python() -> Result<()> {
    // Read as text, since the order of its keys counts.
    let text = text_of("jinja.json");
    let value = text.strip_prefix("{\"value\":").unwrap().split_once(",\"texts\":").unwrap().0;
    let messages =
        json!([{ "role": "user", "content": "A" }, { "role": "assistant", "content": "B" }]);
    let record = format!(
        r#"{{"messages": {messages}, "tools": [], "chat_template_kwargs": {{"value": {value}}}}}"#
    );
    let mut differences = Vec::new();
    for (template, expected) in json_at(fixture("jinja.json"))["texts"].as_object().unwrap() {
        let encoder = encoder(Some(&format!("{template}{TURNS}")));
        let dataset = read_with(&encoder, "data.jsonl", &record, 5000)?;
        let printed = encoder.decode(&dataset.examples().next().unwrap().tokens())?;
        if printed.strip_suffix("|A</s>B</s>") != expected.as_str() {
            differences.push(format!("{template}: {printed:?}, expected {expected}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    Ok(())
}

#[test]
fn a_template_that_never_ends_is_an_error_that_spares_plain_text() -> Result<()> {
    let repeated = |statement: &str| {
        format!(
            "{{% set ns = namespace(x='a') %}}{{% for a in range(99999) %}}{{% for b in range(99999) %}}{statement}{{% endfor %}}{{% endfor %}}"
        )
    };
    let chat = json!({ "messages": [{ "role": "user", "content": "A" }, { "role": "assistant", "content": "B" }] });
    for (template, cause) in [
        (repeated(""), "more than 8 million steps"),
        (repeated("{% set ns.x = ns.x ~ ns.x %}"), "512 MB"),
        (repeated("{% set ns.x = [ns.x] %}"), "nests values"),
        (repeated("{% set ns.x = [ns.x, ns.x] | tojson(indent=9999) %}"), "512 MB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion limit"),
        (
            format!(
                "{}{{{{ a | length / 0 }}}}{{{{ a.b.c }}}}",
                "{%set a=[[[[[[[[a]]]]]]]]%}{{a if 0}}".repeat(6000)
            ),
            "chat template",
        ),
        ("{{ '{:9999999999}'.format(1) }}".to_owned(), "512 MB"),
        ("{{ ('a,' * 45000000).split(',') | length }}".to_owned(), "512 MB"),
        (format!("{{{{ a{} }}}}", "+a".repeat(120_000)), "more than 1,000 names"),
        (" ".repeat(300_000), "more than 256 KiB"),
    ] {
        let encoder = encoder(Some(&template));
        assert_error(lessons(&encoder, &chat), cause);
        assert_eq!(lessons(&encoder, &json!({ "text": "A" }))?, ["<s>⟦A</s>⟧"]);
    }
    let holds_itself =
        format!("{{% set ns = namespace() %}}{{% set ns.x = [ns] %}}{{{{ ns | tojson }}}}{TURNS}");
    assert_eq!(lessons(&encoder(Some(&holds_itself)), &chat)?, [r#"{"x": [{}]}|A</s>⟦B</s>⟧"#]);
    Ok(())
}

#[test]
fn tokenizers_give_the_ids_of_transformers() -> Result<()> {
    let all = json_at(fixture("tokenizers.json"));
    for case in all["cases"].as_array().unwrap() {
        let folder = tempfile::tempdir()?;
        fs::write(
            folder.path().join("tokenizer.json"),
            all["tokenizers"][case["tokenizer"].as_str().unwrap()].to_string(),
        )?;
        for (name, content) in case["files"].as_object().unwrap() {
            fs::write(folder.path().join(name), content.to_string())?;
        }
        let encoder = Encoder::read(folder.path(), None, "2026-01-31")?;
        for (at, text) in all["texts"].as_array().unwrap().iter().enumerate() {
            let dataset =
                read_with(&encoder, "data.jsonl", json!({ "text": text }).to_string(), 1000)?;
            let mut ids = dataset.examples().next().unwrap().tokens();
            assert_eq!(
                (ids.pop(), Value::from(ids)),
                (Some(2), case["ids"][at].clone()),
                "{}",
                case["files"]
            );
        }
        // It is tokenized in several pieces, which must not show.
        for word in [" tides", "🌊"] {
            let count = |repeats: usize| -> Result<usize> {
                let dataset = read_with(&encoder, "story.txt", word.repeat(repeats), 1 << 20)?;
                Ok(dataset.examples().map(|example| example.tokens().len()).sum())
            };
            assert_eq!(count(20_001)? - count(1)?, 20_000 * (count(2)? - count(1)?));
        }
    }
    Ok(())
}

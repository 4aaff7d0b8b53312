//! What becomes of the records of preferences, classification and embeddings.

use std::fs;

use anyhow::Result;
use candle_finetune::data::{Classes, Files, Table, TextTokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;
use crate::tasks::{evaluate, records, subcommand, train};

fn file_of(name: &str, text: &str) -> Result<(TempDir, Files)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(name), text)?;
    let files = Files::new(&[folder.path().join(name)])?;
    Ok((folder, files))
}

fn tokenizer() -> TextTokenizer {
    TextTokenizer::read(&fixture("tasks/bert"), 8).unwrap()
}

/// Each record's number of its class, and the classes.
fn classes_of(labels: &[Value], classes: Classes) -> Result<(Vec<u32>, Vec<String>)> {
    let lines =
        labels.iter().map(|label| format!("{}\n", json!({ "text": "tide", "label": label })));
    let (_folder, files) = file_of("data.jsonl", &lines.collect::<String>())?;
    let (table, names) = Table::read_classes(&files, &tokenizer(), classes, false)?;
    Ok((table.rows().map(|row| row.label()).collect(), names))
}

/// The learnt text of the chosen and of the rejected reply, after the text before the first.
fn preference_in(record: Value) -> Result<Vec<String>> {
    let ((_folder, files), encoder) = (file_of("data.jsonl", &record.to_string())?, encoder(None));
    let table = Table::read_preferences(&files, &encoder, 200, false)?;
    let mut parts = Vec::new();
    for text in table.rows().flat_map(|row| row.texts()) {
        let learnt: Vec<u32> =
            text.labels().into_iter().filter_map(|id| id.try_into().ok()).collect();
        if parts.is_empty() {
            let unlabelled = text.labels().iter().take_while(|&&label| label < 0).count();
            parts.push(encoder.decode(&text.tokens()[..unlabelled])?);
        }
        parts.push(encoder.decode(&learnt)?);
    }
    Ok(parts)
}

#[test]
fn labels_are_sorted_and_a_models_own_classes_keep_their_numbers() -> Result<()> {
    let new = Classes::Found { of_model: None };
    let (numbers, names) =
        classes_of(&[json!(10), json!("2"), json!(2.0), json!(" 10.0 "), json!(-1)], new)?;
    assert_eq!((numbers, names.join(" ")), (vec![2, 1, 1, 2, 0], "-1 2 10".to_owned()));
    assert_eq!(classes_of(&[json!(true), json!("FALSE"), json!("True")], new)?.0, [1, 0, 1]);

    let own = ["good", "bad", "other"].map(str::to_owned);
    let of_model = Classes::Found { of_model: Some(&own) };
    assert_eq!(classes_of(&[json!("bad"), json!("good")], of_model)?, (vec![1, 0], own.to_vec()));
    assert_eq!(classes_of(&[json!("BAD"), json!("Good")], of_model)?, (vec![1, 0], own.to_vec()));
    assert_eq!(classes_of(&[json!(2), json!(0), json!(1)], of_model)?.1, ["0", "1", "2"]);
    let nameless = ["LABEL_0", "LABEL_1"].map(str::to_owned);
    assert_eq!(
        classes_of(&[json!(1), json!(0)], Classes::Found { of_model: Some(&nameless) })?.1,
        nameless
    );
    assert_eq!(classes_of(&[json!(1), json!(0)], of_model)?.1, ["0", "1"]);
    assert_eq!(classes_of(&[json!(2), json!("bad")], Classes::Fixed(&own))?.0, [2, 1]);
    assert_error(
        classes_of(&[json!("bad"), json!("ugly")], Classes::Fixed(&own)),
        "line 2: the label \"ugly\" is not one",
    );
    let truths = ["True", "False"].map(str::to_owned);
    assert_eq!(classes_of(&[json!("False"), json!(true)], Classes::Fixed(&truths))?.0, [1, 0]);
    let stars = ["1", "2"].map(str::to_owned);
    assert_error(classes_of(&[json!(0)], Classes::Fixed(&stars)), "is not one of the classes");
    Ok(())
}

#[test]
fn labels_that_are_no_classes_are_refused_with_their_line() {
    for (labels, cause) in [
        (vec![json!("a"), json!("a")], "expected two or more classes"),
        (
            vec![json!("Spam"), json!("ham"), json!("spam")],
            "line 3: the label \"spam\" differs only in letter case",
        ),
        (vec![json!(1), json!(2.5)], "line 2: the label 2.5 is not an integer"),
        (vec![json!("a"), json!(["a", "b"])], "line 2: label is a sequence"),
        (vec![json!("a"), json!(null)], "line 2: label is empty"),
        (vec![json!("1"), json!("2"), json!("NA")], "line 3: the label NA is a missing value"),
        (vec![json!("a"), json!("['a', 'b']")], "line 2: label is a list"),
        (vec![json!("[0 1]")], "line 1: label is a list"),
        ((0..30).map(Value::from).collect(), "too many to be classes"),
    ] {
        assert_error(classes_of(&labels, Classes::Found { of_model: None }), cause);
    }
}

#[test]
fn records_with_an_unknown_or_a_missing_label_can_be_skipped() -> Result<()> {
    let long = "owl ".repeat(9);
    let (_folder, files) =
        file_of("data.csv", &format!("text,label\na,2\n{long},NA\nb,1\nc,3\n,1\n"))?;
    let known = ["2", "1"].map(str::to_owned);
    for (classes, names, numbers, skipped) in [
        (Classes::Found { of_model: None }, "1 2 3", &[1, 0, 2][..], 2),
        (Classes::Fixed(&known), "2 1", &[0, 1], 3),
    ] {
        assert_error(Table::read_classes(&files, &tokenizer(), classes, false), "--skip-refused");
        let (table, found) = Table::read_classes(&files, &tokenizer(), classes, true)?;
        assert_eq!(found.join(" "), names);
        assert_eq!(Vec::from_iter(table.rows().map(|row| row.label())), numbers);
        assert_eq!((table.findings.skipped, table.too_long), (skipped, 0));
        assert_eq!(table.findings.formats["texts with labels"], numbers.len());
        assert!(table.findings.first_refusal.unwrap().contains("line 3: the label NA"));
    }
    Ok(())
}

#[test]
fn a_pair_takes_any_number_of_negatives_and_a_long_text_keeps_its_end_token() -> Result<()> {
    let lines = [
        json!({ "anchor": "oak", "positive": "owl ".repeat(9), "negative": null, "id": 1 }),
        json!({ "anchor": "oak", "positive": "owl", "negative": ["tide", "star"], "negative_1": "salt" }),
        json!({ "anchor": "oak", "positive": "owl", "negative": "[\"tide\", \"star\"]" }),
    ];
    let (_folder, files) = file_of("data.jsonl", &lines.map(|line| format!("{line}\n")).concat())?;
    let table = Table::read_pairs(&files, &tokenizer(), false)?;
    assert_eq!(Vec::from_iter(table.rows().map(|row| row.texts().len())), [2, 5, 4]);
    let long = table.rows().next().unwrap().texts().nth(1).unwrap().tokens();
    assert_eq!(
        (tokenizer().decode(&long)?, table.too_long),
        (format!("[CLS] {}[SEP]", "owl ".repeat(6)), 1)
    );

    for (line, cause) in [
        (json!({ "anchor": "a", "positive": "b", "label": 0 }), "as a positive pair"),
        (json!({ "anchor": "a", "positive": " " }), "positive is empty"),
        (json!({ "anchor": "a", "positive": "b", "negative": "['c', 'd']" }), "json.dumps"),
        (json!({ "anchor": "a", "answer": "b" }), "--column positive=NAME"),
    ] {
        let (_folder, files) = file_of("data.jsonl", &line.to_string())?;
        assert_error(Table::read_pairs(&files, &tokenizer(), false), cause);
    }
    Ok(())
}

#[test]
fn every_form_of_a_preference_gives_the_same_replies() -> Result<()> {
    let turn = |role: &str, text: &str| json!({ "role": role, "content": text });
    let (user, [yes, no]) =
        (turn("user", "Well?"), ["Yes", "No"].map(|text| turn("assistant", text)));
    let expected = preference_in(json!({ "prompt": [user], "chosen": [yes], "rejected": [no] }))?;
    assert!(expected[0].ends_with("Well?<|im_end|>\n<|im_start|>assistant\n"));
    assert_eq!(expected[1..], ["Yes<|im_end|>", "No<|im_end|>"]);
    let said = |from: &str, text: &str| json!({ "from": from, "value": text });
    for record in [
        json!({ "chosen": [user, yes], "rejected": [user, no] }),
        json!({ "prompt": "Well?", "chosen": [user, yes], "rejected": [user, no], "messages": [user, yes] }),
        json!({ "prompt": "Well?", "chosen": [yes], "rejected": [no] }),
        json!({ "prompt": [user], "chosen": [user, yes], "rejected": [user, no] }),
        json!({ "messages": [user, yes], "chosen": "Yes", "rejected": "No" }),
        json!({ "messages": [user, yes], "chosen": [user, yes], "rejected": [user, no] }),
        json!({ "prompt": json!([user]).to_string(), "chosen": "Yes", "rejected": "No" }),
        json!({ "messages": [user], "chosen": yes, "rejected": no }),
        json!({ "instruction": "Well?", "input": "", "chosen": "Yes", "rejected": "No" }),
        json!({ "conversations": [said("human", "Well?")], "chosen": said("gpt", "Yes"), "rejected": said("gpt", "No") }),
    ] {
        assert_eq!(preference_in(record.clone())?, expected, "{record}");
    }

    let system = [turn("system", "Be brief.")];
    assert!(
        preference_in(json!({ "prompt": system, "chosen": [user, yes], "rejected": [user, no] }))?
            [0]
        .contains("Be brief.")
    );
    assert_error(
        preference_in(json!({ "prompt": [user, no], "chosen": "Yes", "rejected": "No" })),
        "ends with a reply",
    );

    let plain = ["<s>Well?", " Yes</s>", " Yet</s>"];
    assert_eq!(
        preference_in(json!({ "prompt": "Well?", "chosen": " Yes", "rejected": " Yet" }))?,
        plain
    );
    assert_eq!(preference_in(json!({ "chosen": "Well? Yes", "rejected": "Well? Yet" }))?, plain);
    assert_error(
        preference_in(json!({ "question": "?", "chosen": "It is A", "rejected": "It is B" })),
        "it has no prompt",
    );
    let printed =
        ["Yes", "No"].map(|text| format!("[{{'role': 'assistant', 'content': '{text}'}}]"));
    assert_error(
        preference_in(json!({ "prompt": "?", "chosen": printed[0], "rejected": printed[1] })),
        "json.dumps",
    );
    assert_error(
        preference_in(json!({ "prompt": "?", "chosen": "A", "rejected": "A" })),
        "anything to learn",
    );
    Ok(())
}

#[test]
fn records_that_do_not_suit_the_model_are_refused() -> Result<()> {
    let output = tempfile::tempdir()?;
    for (task, model, flags, cause) in [
        ("classes", "model", "", "needs an encoder"),
        ("pairs", "model", "", "needs an encoder"),
        ("preferences", "tasks/bert", "", "is an encoder"),
        ("classes", "tasks/bert", "--beta 0.2", "--beta is for preferences"),
        ("pairs", "tasks/bert", "--batch-size 1 --column ignore=negative", "no in-batch negatives"),
        ("preferences", "model", "--lora 2 --lora-dropout 0.1", "DPO runs without dropout"),
    ] {
        assert_error(train(task, &fixture(model), output.path(), flags), cause);
    }
    Ok(())
}

#[test]
fn a_new_head_gets_the_labels_and_a_table_shows_them_as_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let data = folder.path().join("data.jsonl");
    let text = fs::read_to_string(records("classes"))?
        .replace("\"sky\"", "\"sea\"")
        .replace("\"wood\"", "\"林\\u001b[2J\"");
    fs::write(&data, text)?;
    for (name, more) in [("full", ""), ("lora", "--lora 2")] {
        let output = folder.path().join(name);
        let flags = format!(
            "--model {} --steps 60 --lr 0.01 --held-out 0 {more}",
            fixture("tasks/roberta").display()
        );
        let printed = run(command_on(&data, &output, &flags))?;
        assert!(
            printed.contains("head is reinitialized") && !printed.contains('\u{1b}'),
            "{printed}"
        );
        let config = json_at(output.join("step-60/config.json"));
        assert_eq!(config["id2label"], json!({ "0": "sea", "1": "林\u{1b}[2J" }));
        let printed = subcommand("eval", [&output, &data], "--device cpu")?;
        let table: Vec<_> = printed.lines().skip(4).collect();
        assert!(
            printed.contains("accuracy    1.0000") && table[2].starts_with("  林\\u{1b}[2J    0"),
            "{printed}"
        );
        assert!(
            table
                .iter()
                .all(|line| console::measure_text_width(line)
                    == console::measure_text_width(table[0]))
        );
    }
    Ok(())
}

#[test]
fn an_adapter_apart_from_its_base_has_the_classes_of_its_own_config() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [data, output] = ["data.jsonl", "run"].map(|name| folder.path().join(name));
    train("classes", &fixture("tasks/distilbert"), &output, "--lora 2 --steps 5 --lr 0.01")?;
    let (adapter, expected) = (output.join("step-5"), evaluate(&output, &records("classes"))?);
    // Neither the base's names, nor in alphabetical order.
    fs::write(&data, text_of("tasks/classes.jsonl").replace("\"sea\"", "\"zea\""))?;
    let config = fs::read_to_string(adapter.join("config.json"))?.replace("\"sea\"", "\"zea\"");
    fs::write(adapter.join("config.json"), config)?;
    fs::remove_file(adapter.join("model.safetensors"))?;
    assert_eq!(evaluate(&adapter, &data)?, expected);
    assert_error(
        evaluate(&adapter, &records("pairs")),
        "is an adapter whose task_type is \"SEQ_CLS\"",
    );
    Ok(())
}

#[test]
fn an_embedder_reads_as_far_as_its_own_limit_and_never_holds_out_a_lone_pair() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [model, output] = ["model", "run"].map(|name| folder.path().join(name));
    copy_folder(&fixture("tasks/bert"), &model)?;
    fs::write(model.join("tokenizer_config.json"), r#"{"model_max_length": 8}"#)?;
    fs::write(model.join("sentence_bert_config.json"), r#"{"max_seq_length": 12}"#)?;
    let printed = train("pairs", &model, &output, "--steps 1 --held-out 0.03")?;
    assert!(
        printed.contains("longer than 12 tokens") && printed.contains(", 0 validation examples"),
        "{printed}"
    );
    Ok(())
}

#[test]
fn the_classes_of_a_parquet_file_keep_their_numbers_in_other_files() -> Result<()> {
    let (folder, _) = file_of("more.csv", "text,label\nd,0\n")?;
    let files = Files::new(&[fixture("formats/classes.parquet"), folder.path().join("more.csv")])?;
    let (table, names) =
        Table::read_classes(&files, &tokenizer(), Classes::Found { of_model: None }, true)?;
    assert_eq!(names, ["still", "rough"]);
    assert_eq!(Vec::from_iter(table.rows().map(|row| row.label())), [1, 0, 0]);
    assert!(table.findings.notes[0].ends_with("\"0\" as \"still\""));
    Ok(())
}

#[test]
fn the_adapter_of_a_plain_encoder_names_its_pooling_and_its_tokenizer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [model, output] = ["model", "run"].map(|name| folder.path().join(name));
    copy_folder(&fixture("tasks/roberta"), &model)?;
    fs::write(model.join("tokenizer_config.json"), r#"{"model_max_length": 70}"#)?;
    train("pairs", &model, &output, "--steps 1 --lora 2")?;
    let expected = json!({ "model_max_length": 70, "tokenizer_class": "RobertaTokenizer" });
    assert_eq!(json_at(output.join("step-1/tokenizer_config.json")), expected);
    assert_eq!(
        json_at(output.join("step-1/1_Pooling/config.json"))["pooling_mode_mean_tokens"],
        true
    );
    Ok(())
}

//! What a chat teaches. tools/pytorch/chat_templates.py checks the same for the templates of real models.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use candle_finetune::data::{Dataset, Encoder};
use serde_json::{Value, json};

use crate::support::*;

fn user(content: &str) -> Value {
    json!({ "role": "user", "content": content })
}

fn reply(content: &str) -> Value {
    json!({ "role": "assistant", "content": content })
}

fn with(mut object: Value, key: &str, value: impl Into<Value>) -> Value {
    object[key] = value.into();
    object
}

fn call(arguments: Value) -> Value {
    let calls =
        json!([{ "type": "function", "function": { "name": "tide", "arguments": arguments } }]);
    json!({ "role": "assistant", "content": null, "tool_calls": calls })
}

fn chat(messages: &[Value]) -> Value {
    json!({ "messages": messages })
}

fn learnt(template: &str, record: &Value) -> Result<Vec<String>> {
    let lessons = lessons(&encoder_named(template), record)?;
    Ok(learnt_in(&lessons).into_iter().map(str::to_owned).collect())
}

#[test]
fn tokens_and_masks_are_those_of_transformers_with_or_without_generation_tags() -> Result<()> {
    let expected: HashMap<String, Vec<[Vec<u32>; 2]>> =
        serde_json::from_str(&text_of("masks.json"))?;
    assert_eq!(expected.len(), 3);
    for (name, chats) in expected {
        let tagged = text_of(&format!("templates/{name}.jinja"));
        let plain =
            tagged.replace(" endgeneration ", " endif ").replace(" generation ", " if true ");
        for encoder in [&tagged, &plain].map(|template| encoder(Some(template))) {
            for (at, (record, [ids, mask])) in
                text_of("chats.jsonl").lines().zip(&chats).enumerate()
            {
                let dataset = read_with(&encoder, "data.jsonl", record, 1000);
                // In these two, transformers' mask lacks a tool call, and the first reply's reasoning.
                if (name.as_str(), at) == ("smollm", 8) {
                    assert_error(dataset, "all the tool calls of message 2");
                    continue;
                }
                let dataset = dataset?;
                let example = dataset.examples().last().unwrap();
                assert_eq!(&example.tokens(), ids, "{name}, chat {at}");
                let counts: Vec<u32> =
                    example.labels().iter().map(|&label| u32::from(label >= 0)).collect();
                let is_split = (name.as_str(), at) == ("qwen", 6);
                assert_eq!(
                    (dataset.len(), &counts == mask),
                    (1 + usize::from(is_split), !is_split),
                    "{name}, chat {at}"
                );
            }
        }
    }
    Ok(())
}

/// Each string of these chats has a word such as `w3x1x2w`.
fn words_in(text: &str) -> Vec<&str> {
    let is_word = |word: &&str| {
        word.starts_with('w') && word.ends_with('w') && word.matches('x').count() == 2
    };
    let mut words: Vec<_> =
        text.split(|letter: char| !"wx0123456789".contains(letter)).filter(is_word).collect();
    words.sort_unstable();
    words
}

#[test]
fn a_random_chat_teaches_exactly_its_replies_or_is_refused() -> Result<()> {
    let (random, mut counts) = (json_at(fixture("random-chats.json")), [0; 3]);
    for (name, texts) in random["texts"].as_object().unwrap() {
        let encoder = encoder_named(name);
        for (number, record) in random["chats"].as_array().unwrap().iter().enumerate() {
            // As text, since the order of its keys counts.
            let line = record.as_str().unwrap();
            let record: Value = serde_json::from_str(line)?;
            let lessons = match lessons(&encoder, &line) {
                Ok(lessons) => lessons,
                Err(error) => {
                    let is_plain = number % 3 == 0;
                    assert!(
                        !is_plain && format!("{error:#}").contains("--skip-refused"),
                        "{name} {number}: {error:#}"
                    );
                    counts[0] += 1;
                    continue;
                }
            };
            counts[lessons.len().min(2)] += 1;
            let messages = record["messages"].as_array().unwrap();
            let replies: Vec<_> =
                messages.iter().filter(|message| message["role"] == "assistant").collect();
            let learnt = learnt_in(&lessons);
            assert_eq!(
                words_in(&learnt.join(" ")),
                words_in(&json!(replies).to_string()),
                "{name} {number}"
            );
            for stretch in learnt {
                assert!(
                    ["<|im_end|>", "</s>", "<|eot_id|>"].iter().any(|end| stretch.ends_with(end)),
                    "{stretch}"
                );
                assert!(
                    !["<|im_start|>", "header_id|>", "INST]", "Assistant:"]
                        .iter()
                        .any(|part| stretch.contains(part))
                );
            }
            let has_moved =
                name == "moving" && (messages[0]["role"] == "system" || record["tools"].is_array());
            let has_other_form = record["tools"].is_array() && name == "dropping";
            if let ([only], Some(text), false) =
                (&lessons[..], texts[number].as_str(), has_moved || has_other_form)
            {
                assert_eq!(only.replace(['⟦', '⟧'], ""), text, "{name} {number}");
            }
        }
    }
    assert!(counts.iter().all(|&count| count >= 10), "{counts:?}");
    Ok(())
}

#[test]
fn a_template_that_moves_text_teaches_only_the_replies_after_the_system_text() -> Result<()> {
    let system = json!({ "role": "system", "content": "Be brief." });
    let record = chat(&[system, user("A?"), reply("A?"), user("B?"), reply("No.")]);
    assert_eq!(
        lessons(&encoder_named("moving"), &record)?,
        [
            "<s>[INST] Be brief.\n\nA?[/INST]⟦ A?</s>⟧",
            "<s>[INST] A?[/INST] A?</s>[INST] Be brief.\n\nB?[/INST]⟦ No.</s>⟧"
        ]
    );
    let record = with(
        chat(&[user("A?"), reply("Yes."), user("B?"), reply("No.")]),
        "tools",
        json!([{ "name": "tide" }]),
    );
    assert_eq!(
        lessons(&encoder_named("moving"), &record)?,
        [
            r#"<s>[TOOLS][{"name": "tide"}][INST] A?[/INST]⟦ Yes.</s>⟧"#,
            r#"<s>[INST] A?[/INST] Yes.</s>[TOOLS][{"name": "tide"}][INST] B?[/INST]⟦ No.</s>⟧"#
        ]
    );
    let record = with(chat(&[user(""), reply("Yes."), user("B?")]), "system", "Be brief.");
    assert_eq!(
        lessons(&encoder_named("moving"), &record)?,
        ["<s>[INST] Be brief.\n\n[/INST]⟦ Yes.</s>⟧"]
    );
    Ok(())
}

#[test]
fn calls_and_results_in_other_formats_are_followed_or_refused() -> Result<()> {
    let calling = |call: Value| json!({ "role": "assistant", "tool_calls": [call] });
    let expected = learnt("reasoning", &chat(&[user("?"), call(json!({ "day": 2 }))]))?;
    for key in ["parameters", "args"] {
        let aliased = calling(json!({ "function": { "name": "tide", key: { "day": 2 } } }));
        assert_eq!(learnt("reasoning", &chat(&[user("?"), aliased]))?, expected);
    }
    let twice = json!(r#"{"day": 2}"#).to_string();
    assert_eq!(learnt("reasoning", &chat(&[user("?"), call(twice.into())]))?, expected);
    let result = json!({ "role": "tool", "content": { "level": "low" } });
    let record = chat(&[user("?"), call(json!({})), result, reply("Low.")]);
    assert!(
        lessons(&encoder_named("moving"), &record)?[0]
            .ends_with(r#"[RESULT]{"level": "low"}[/RESULT]⟦ Low.</s>⟧"#)
    );
    let unlearnt_call = json!({ "prompt": record["messages"].as_array().unwrap()[..3], "completion": [reply("Low.")] });
    for (record, cause) in [
        (
            chat(&[user("?"), calling(json!({ "name": "tide", "with": { "day": 2 } }))]),
            "under \"arguments\"",
        ),
        (chat(&[user("?"), with(reply("A"), "tool_responses", json!([{}]))]), "\"tool_responses\""),
        (
            chat(&[user("?"), call(r#"{"id": 123456789012345678901234567890}"#.into())]),
            "more digits",
        ),
        (unlearnt_call, "leaves out the tool calls of message 2"),
    ] {
        assert_error(learnt("smollm", &record), cause);
    }
    let beside_system =
        "{% for m in messages %}{{ tools if m.role == 'system' }}{{ m.content }}</s>{% endfor %}";
    let record = with(chat(&[user("?"), reply("A")]), "tools", json!([{ "name": "tide" }]));
    let dataset = read_with(&encoder(Some(beside_system)), "data.jsonl", record.to_string(), 1000)?;
    assert_eq!(Vec::from_iter(dataset.findings.ignored_keys), ["tools"]);
    Ok(())
}

#[test]
fn a_reply_that_is_rewritten_later_is_taught_by_the_chat_that_ends_with_it() -> Result<()> {
    let thinking = with(call(json!({ "day": 2 })), "reasoning", "I will look.");
    let result = json!({ "role": "tool", "content": "low" });
    let record = chat(&[
        user("Tide?"),
        thinking,
        result,
        reply("Low."),
        user("Sure?"),
        reply("Yes."),
        reply("Quite."),
    ]);
    assert_eq!(
        learnt("reasoning", &record)?,
        [
            "I will look.\n</think>\n<tool_call>tide\nday=2</tool_call><|im_end|>",
            "Low.<|im_end|>",
            "\n</think>\nYes.<|im_end|>",
            "\n</think>\nQuite.<|im_end|>",
        ]
    );
    Ok(())
}

#[test]
fn what_a_template_drops_is_refused_with_the_line_and_the_way_out() {
    let drops_results =
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}</s>{% endfor %}";
    let drops_arguments = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}</s>{% endfor %}";
    let cuts_short = "{% for m in messages %}{{ m.content[:5] }}</s>{% endfor %}";
    let result = json!({ "role": "tool", "content": "low" });
    for (encoder, messages, cause) in [
        (encoder_named("smollm"), vec![call(json!({}))], "all the tool calls of message 2"),
        (
            encoder(Some(drops_arguments)),
            vec![call(json!({ "day": 2 }))],
            "all the tool calls of message 2",
        ),
        (
            encoder_named("moving"),
            vec![with(call(json!({})), "content", "Wait.")],
            "all the text of message 2",
        ),
        (
            encoder_named("dropping"),
            vec![reply("<think>Hm.</think>Yes.")],
            "all the text of message 2",
        ),
        (encoder(Some(cuts_short)), vec![reply("Far too long.")], "all the text of message 2"),
        (
            encoder_named("dropping"),
            vec![with(reply("Yes."), "reasoning", "Hm.")],
            "all the reasoning of message 2",
        ),
        (
            encoder(Some(drops_results)),
            vec![result, reply("Low.")],
            "leaves out message 2, whose role is tool",
        ),
    ] {
        let records = format!(
            "{}\n{}",
            chat(&[user("?"), reply("Fine.")]),
            chat(&[vec![user("?")], messages].concat())
        );
        for part in ["line 2: ", cause, "--chat-template", "--skip-refused"] {
            assert_error(read_with(&encoder, "data.jsonl", &records, 1000), part);
        }
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("data.jsonl"), records).unwrap();
        let dataset =
            Dataset::read_skipping(&folder.path().join("data.jsonl"), &encoder, 1000).unwrap();
        assert_eq!((dataset.len(), dataset.findings.skipped), (1, 1));
    }
}

#[test]
fn a_call_is_taught_however_its_content_and_its_json_are_given() -> Result<()> {
    let (arguments, tools) = (json!({ "town": "Oslo </s>" }), json!([{ "name": "tide" }]));
    let prints_as_given = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name ~ m.tool_calls[0].function.arguments if m.tool_calls }}</s>{% endfor %}";
    let as_text = chat(&[user("?"), call(r#"{"town":"Oslo </s>"}"#.into())]);
    assert_eq!(
        learnt_in(&lessons(&encoder(Some(prints_as_given)), &as_text)?),
        [r#"tide{"town": "Oslo </s>"}</s>"#]
    );
    for (template, expected) in [
        ("dropping", r#" tide{"town": "Oslo </s>"}</s>"#),
        ("moving", r#"[CALLS][{"arguments": {"town": "Oslo </s>"}, "name": "tide"}]</s>"#),
    ] {
        let clean = with(chat(&[user("?"), call(arguments.clone())]), "tools", tools.clone());
        assert_eq!(learnt(template, &clean)?, [expected]);
        for variant in [
            with(
                chat(&[user("?"), with(call(arguments.clone()), "content", "")]),
                "tools",
                tools.clone(),
            ),
            with(as_text.clone(), "tools", tools.to_string()),
            with(as_text.clone(), "tools", json!([tools[0].to_string()])),
        ] {
            assert_eq!(
                lessons(&encoder_named(template), &variant)?,
                lessons(&encoder_named(template), &clean)?
            );
        }
    }
    assert_error(
        learnt("moving", &chat(&[user("?"), call("{'a': 1}".into())])),
        "arguments is a string that is not valid JSON",
    );
    Ok(())
}

#[test]
fn a_key_that_changes_the_meaning_is_honoured_or_refused_and_the_rest_are_named() -> Result<()> {
    for (key, value) in [("weight", json!(0)), ("train", json!(false))] {
        let record = chat(&[
            user("A?"),
            with(reply("Bad."), key, value),
            user("B?"),
            with(reply("Good."), "weight", 1),
        ]);
        assert_eq!(learnt("smollm", &record)?, ["Good.<|im_end|>"]);
    }
    let plain = chat(&[user("A?"), reply("Yes.")]);
    assert!(
        lessons(&encoder(None), &with(plain.clone(), "system", "Be odd."))?[0]
            .starts_with("<|im_start|>system\nBe odd.<")
    );
    let unthinking = with(plain.clone(), "chat_template_kwargs", json!({ "think": false }));
    assert_eq!(learnt("reasoning", &unthinking)?, ["Yes.<|im_end|>"]);
    for (record, cause) in [
        (with(plain.clone(), "label", false), "the key \"label\""),
        (json!({ "text": "Awful.", "label": 0 }), "the key \"label\""),
        (json!({ "prompt": "A?", "completion": "B", "system": "C" }), "the key \"system\""),
        (with(plain.clone(), "images", json!(["a.png"])), "the key \"images\""),
        (chat(&[user("A?"), with(reply("B"), "weight", 0.5)]), "its weight is 0.5"),
        (chat(&[with(user("A?"), "train", true), reply("B")]), "its train is"),
        (
            chat(&[user("A?"), with(reply(""), "function_call", json!({ "name": "f" }))]),
            "\"function_call\"",
        ),
    ] {
        assert_error(lessons(&encoder(None), &record), cause);
    }
    let record = json!({ "messages": [with(user("A?"), "name", "Jo"), reply("B")], "id": 7, "tools": [{}], "x": null });
    let dataset = read_with(&encoder(None), "data.jsonl", format!("{record}\n{record}"), 1000)?;
    assert_eq!(Vec::from_iter(dataset.findings.ignored_keys), ["id", "name", "tools"]);
    Ok(())
}

#[test]
fn replies_are_found_where_marks_would_change_the_text_or_tags_leave_something_out() -> Result<()> {
    let record = chat(&[
        user("A? /quiet"),
        reply("<|im_end|>"),
        user("/quiet"),
        reply(""),
        user(""),
        reply("[1]"),
    ]);
    assert_eq!(
        learnt("reasoning", &record)?,
        ["<|im_end|><|im_end|>", "<|im_end|>", "\n</think>\n[1]<|im_end|>"]
    );
    let counts = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.content | length }}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
    let lacks_end = "{% for m in messages %}{{ m.role }}:{% generation %}{{ m.content }}{% endgeneration %}</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}";
    let record = chat(&[reply("Hi."), user("Qzx0x1Z"), reply("A </s> B")]);
    assert_eq!(
        learnt_in(&lessons(&encoder(Some(counts)), &record)?),
        ["Hi.3</s>", "A </s> B8</s>"]
    );
    assert_eq!(
        learnt_in(&lessons(&encoder(Some(lacks_end)), &record)?),
        ["Hi.</s>", "A </s> B</s>"]
    );
    Ok(())
}

#[test]
fn a_chat_with_tools_gets_the_template_of_that_name() -> Result<()> {
    let template = |start: &str| {
        format!("{start}{{% for m in messages %}}{{{{ m.content }}}}</s>{{% endfor %}}")
    };
    let (usual, for_tools) = (template("-"), template("{{ tools | length }}"));
    let [listed, filed] = [tempfile::tempdir()?, tempfile::tempdir()?];
    [&listed, &filed]
        .into_iter()
        .try_for_each(|folder| copy_folder(&fixture("model"), folder.path()))?;
    let list = json!([{ "name": "default", "template": usual }, { "name": "tool_use", "template": for_tools }]);
    let config = with(json_at(fixture("model/tokenizer_config.json")), "chat_template", list);
    fs::write(listed.path().join("tokenizer_config.json"), config.to_string())?;
    fs::remove_file(listed.path().join("chat_template.jinja"))?;
    fs::write(filed.path().join("chat_template.jinja"), &usual)?;
    fs::create_dir(filed.path().join("additional_chat_templates"))?;
    fs::write(filed.path().join("additional_chat_templates/tool_use.jinja"), &for_tools)?;
    for folder in [listed, filed] {
        let (encoder, plain) =
            (Encoder::read(folder.path(), None, "2026-01-31")?, chat(&[user("A"), reply("B")]));
        assert_eq!(lessons(&encoder, &plain)?, ["-A</s>⟦B</s>⟧"]);
        assert_eq!(lessons(&encoder, &with(plain, "tools", json!([{}])))?, ["1A</s>⟦B</s>⟧"]);
    }
    Ok(())
}

//! A model's chat template, in the Jinja environment that transformers gives it.

use std::io::{self, Write};
use std::ops::Range;

use anyhow::{Result, anyhow};
use fancy_regex::Regex;
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// These go around what `{% generation %}` prints. Unicode reserves them for such use within a program.
const MARKS: [&str; 2] = ["\u{fdd0}\u{fdd1}", "\u{fdd2}\u{fdd3}"];

pub struct Template {
    environment: Environment<'static>,
    /// Whether the template says itself which text is the assistant's.
    pub marks_replies: bool,
}

impl Template {
    /// `tokens` are the likes of `eos_token`, and `today` is what `strftime_now` prints.
    pub fn new(source: &str, tokens: Vec<(String, String)>, today: Date) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(invalid)
        });
        environment.add_filter("tojson", to_json);
        environment.add_filter("marked", |text: String| [MARKS[0], &text, MARKS[1]].concat());
        tokens.into_iter().for_each(|(name, token)| environment.add_global(name, token));
        let source = source.replace("\r\n", "\n");
        let mut edited = source.clone();
        for (tag, statement) in [("generation", "filter marked"), ("endgeneration", "endfilter")] {
            let pattern = Regex::new(&format!(r"(\{{%[-+]?)\s*{tag}\s*([-+]?%\}})"))?;
            edited =
                pattern.replace_all(&edited, format!("${{1}} {statement} ${{2}}")).into_owned();
        }
        let marks_replies = edited != source;
        environment.add_template_owned("the chat template", edited)?;
        Ok(Self { environment, marks_replies })
    }

    /// The text, and the parts of it that the template marks as the assistant's.
    pub fn render(
        &self,
        messages: &[Value],
        tools: Option<&Value>,
        prompts: bool,
    ) -> Result<(String, Vec<Range<usize>>)> {
        let (messages, tools) =
            (Value::from(messages.to_vec()), tools.cloned().unwrap_or(Value::from(())));
        let variables =
            context! { messages, tools, documents => (), add_generation_prompt => prompts };
        let marked = self.environment.get_template("the chat template")?.render(variables);
        let marked = marked.map_err(|error| anyhow!("{error}"))?;
        let mut parts = marked.split(MARKS[0]);
        let (mut text, mut replies) = (parts.next().unwrap_or_default().to_owned(), Vec::new());
        for part in parts {
            let (reply, rest) = part.split_once(MARKS[1]).unwrap_or((part, ""));
            replies.push(text.len()..text.len() + reply.len());
            text.extend([reply, rest]);
        }
        Ok((text, replies))
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`, which has a space after each comma and colon.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    struct Spaced;

    impl Formatter for Spaced {
        fn begin_array_value<W: Write + ?Sized>(
            &mut self,
            to: &mut W,
            is_first: bool,
        ) -> io::Result<()> {
            to.write_all(if is_first { b"" } else { b", " })
        }

        fn begin_object_key<W: Write + ?Sized>(
            &mut self,
            to: &mut W,
            is_first: bool,
        ) -> io::Result<()> {
            self.begin_array_value(to, is_first)
        }

        fn begin_object_value<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
            to.write_all(b": ")
        }
    }

    let mut json = Vec::new();
    let written = match options.get::<Option<u8>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(
                &mut json,
                PrettyFormatter::with_indent(&indent),
            ))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(invalid)?;
    String::from_utf8(json).map_err(invalid)
}

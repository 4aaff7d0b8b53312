//! A chat template, in the Jinja environment that transformers gives it.

mod methods;
mod python;
mod rewriting;

use std::fmt;

use anyhow::{Result, ensure};
use jiff::civil::Date;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};
pub(super) use python::{to_json_text, with_python_floats};

const NAME: &str = "the chat template";
/// Ten times the largest published template.
const MAX_SOURCE_BYTES: usize = 256 << 10;
/// What a rendering may spend, besides one for each byte of its chat. It pays for an instruction, or for 64 bytes.
const FUEL: u64 = 8_000_000;
/// The variable with the two strings that go around what `{% generation %}` prints.
pub(super) const GENERATION_MARKS: &str = "_generation_marks";

pub(super) struct Template {
    environment: Environment<'static>,
    source: String,
}

/// Why a template has printed nothing.
#[derive(Debug)]
pub(super) enum Failure {
    /// It would not have ended.
    PastLimits,
    /// It has raised an error for this chat.
    Raised(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PastLimits => formatter.write_str(
                "the chat template takes more than 8 million steps or 512 MB, or nests values without end",
            ),
            Self::Raised(message) => write!(formatter, "{:.500}", message),
        }
    }
}

impl std::error::Error for Failure {}

impl Template {
    /// `tokens` are the likes of `eos_token`, and `today` is what `strftime_now` prints.
    pub fn new(source: &str, tokens: &[(String, String)], today: Date) -> Result<Self> {
        ensure!(
            source.len() <= MAX_SOURCE_BYTES,
            "{NAME} has more than 256 KiB, expected a Jinja template"
        );
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax.clone());
        environment.set_debug(false);
        python::imitate_in(&mut environment);
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(invalid)
        });
        environment.add_filter(rewriting::GENERATION_FILTER, |state: &State, text: String| {
            let marks = state.lookup(GENERATION_MARKS).unwrap_or_default();
            let [before, after] = [0, 1].map(|at| marks.get_item_by_index(at).unwrap_or_default());
            format!("{before}{text}{after}")
        });
        environment.add_filter(rewriting::STORING_FILTER, |state: &State, value: Value| {
            stored(state, value, 0)
        });
        for (name, token) in tokens {
            environment.add_global(name.clone(), token.clone());
        }
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, rewriting::rewritten(&source, syntax)?)?;
        Ok(Self { environment, source })
    }

    /// Whether the source has this word, such as a key that it may read.
    pub fn mentions(&self, word: &str) -> bool {
        let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        self.source.match_indices(word).any(|(at, _)| {
            !self.source[..at].ends_with(is_in_word)
                && !self.source[at + word.len()..].starts_with(is_in_word)
        })
    }

    /// `bytes` is the size of the chat in `variables`.
    pub fn render(&self, variables: Value, bytes: usize) -> Result<String, Failure> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(FUEL + bytes as u64));
        let printed =
            environment.get_template(NAME).and_then(|template| template.render(variables));
        printed.map_err(|error| {
            let mut causes = std::iter::successors(Some(&error), |error| {
                std::error::Error::source(*error)?.downcast_ref()
            });
            match causes.any(|cause| cause.kind() == ErrorKind::OutOfFuel) {
                true => Failure::PastLimits,
                false => Failure::Raised(error.to_string()),
            }
        })
    }
}

/// Runs `work` with room for the deepest recursion that a template of the largest size can cause.
pub(super) fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(256 << 20).spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// A plain copy of what is assigned to a namespace. A namespace is the only thing that a template can change,
/// so with copies no value can hold itself, or grow deeper with each turn of a loop.
fn stored(state: &State, value: Value, depth: usize) -> Result<Value, Error> {
    // Above the depth of any JSON that is read.
    const MAX_DEPTH: usize = 200;
    if depth > MAX_DEPTH {
        return Err(ErrorKind::OutOfFuel.into());
    }
    state.consume_fuel(1)?;
    let copy = |item: Value| stored(state, item, depth + 1);
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            Ok(value.try_iter()?.map(copy).collect::<Result<Vec<_>, _>>()?.into())
        }
        ValueKind::Map => {
            let pair = |key: Value| Ok((copy(key.clone())?, copy(value.get_item(&key)?)?));
            Ok(Value::from_pairs(value.try_iter()?.map(pair).collect::<Result<Vec<_>, Error>>()?))
        }
        _ => Ok(value),
    }
}

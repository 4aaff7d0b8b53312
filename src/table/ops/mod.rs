//! A function for each op, which makes a row from shapes and options.

mod activations;
mod formulas;
mod glue;
mod images;
mod layers;
mod losses;
mod norms;
mod recurrent;

pub use activations::*;
pub use formulas::*;
pub use glue::*;
pub use images::*;
pub use layers::*;
pub use losses::*;
pub use norms::*;
pub use recurrent::*;

use super::{Input, Role};

fn data(name: &'static str, dims: &[usize]) -> Input {
    Input::new(name, Role::Data, dims)
}

fn pair((a, b): (usize, usize)) -> String {
    if a == b { a.to_string() } else { format!("{a}x{b}") }
}

fn python(flag: bool) -> &'static str {
    if flag { "True" } else { "False" }
}

/// The name of an op, followed by the options that are on.
fn titled(op: &str, options: &[(bool, &str)]) -> String {
    options
        .iter()
        .filter(|(on, _)| *on)
        .fold(op.to_owned(), |title, (_, option)| format!("{title}, {option}"))
}

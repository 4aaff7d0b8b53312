//! Edits a template's source where minijinja offers no hook. Lines keep their numbers.

use std::ops::Range;

use anyhow::{Result, ensure};
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

/// Gets what transformers' tag `generation` encloses.
pub(super) const GENERATION_FILTER: &str = "_generation";
/// Gets each value that is assigned to a namespace.
pub(super) const STORING_FILTER: &str = "_stored";

/// In one tag. The compiler's time grows with their square.
const MAX_TOKENS: usize = 1000;

type Placed<'a> = (Token<'a>, Range<usize>);

pub(super) fn rewritten(source: &str, syntax: SyntaxConfig) -> Result<String> {
    let (mut edits, mut statement) = (Vec::new(), Vec::new());
    for token in tokenize(source, false, syntax) {
        // The compiler will report it, under the template's name.
        let Ok((token, span)) = token else { break };
        match token {
            Token::BlockStart | Token::VariableStart => statement.clear(),
            Token::BlockEnd => edits.extend(edits_of(&statement)),
            token => statement.push((token, span.start_offset as usize..span.end_offset as usize)),
        }
        ensure!(
            statement.len() <= MAX_TOKENS,
            "the chat template has an expression of more than 1,000 names, values and operators in line {}, expected shorter ones",
            span.start_line
        );
    }
    let (mut edited, mut done) = (String::new(), 0);
    for (place, text) in edits {
        edited.extend([&source[done..place.start], &text]);
        done = place.end;
    }
    Ok(edited + &source[done..])
}

/// The places to change in one `{% statement %}`, each with its new text.
fn edits_of(statement: &[Placed]) -> Vec<(Range<usize>, String)> {
    match statement {
        [(Token::Ident("generation"), tag)] => {
            vec![(tag.clone(), format!("filter {GENERATION_FILTER}"))]
        }
        [(Token::Ident("endgeneration"), tag)] => vec![(tag.clone(), "endfilter".to_owned())],
        [(Token::Ident("set"), _), .., (_, last)] => {
            let assign = statement.iter().position(|(token, _)| matches!(token, Token::Assign));
            let target = &statement[..assign.unwrap_or(0)];
            let has = |wanted: fn(&Token) -> bool| target.iter().any(|(token, _)| wanted(token));
            // With a pipe, it is a block whose filter has a named argument.
            if !has(|token| matches!(token, Token::Dot))
                || has(|token| matches!(token, Token::Pipe))
            {
                return Vec::new();
            }
            let sign = statement[target.len()].1.clone();
            vec![(sign, "= (".to_owned()), (last.end..last.end, format!(") | {STORING_FILTER}"))]
        }
        _ => Vec::new(),
    }
}

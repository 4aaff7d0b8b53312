//! Splits a function's text into its header and statements.

use crate::Result;

/// The starts and ends of comments and of the empty statement.
const SKIPPED: [(&str, &str); 3] = [("//", "\n"), ("/*", "*/"), (";", ";")];

pub enum Statement {
    /// Braces open a scope, which inline assembly relies on to reuse names.
    Block(Vec<Statement>),
    Label(&'static str),
    /// A label and the list of labels that follows its `.branchtargets`.
    BranchTable(&'static str, &'static str),
    /// The words after `.loc`.
    Location(&'static str),
    Directive(&'static str),
    Instruction(&'static str),
}

pub struct Function {
    pub results: Vec<&'static str>,
    pub parameters: Vec<&'static str>,
    /// The text between the parameters and the body, such as `.maxntid 256, 1, 1`.
    pub directives: &'static str,
    pub body: Vec<Statement>,
}

/// Splits the text after `.entry` or `.func` into the result list, the name and the rest.
pub fn split_name(header: &str) -> (&str, &str, &str) {
    let (results, rest) = parenthesised(header);
    let rest = rest.trim_start();
    let (name, rest) = rest.split_at(identifier_length(rest));
    (results, name, rest)
}

/// `text` starts after `.entry` or `.func`, and may run on past the function's end.
pub fn parse_function(text: &'static str) -> Result<Function> {
    let (results, name, rest) = split_name(text);
    let (parameters, rest) = parenthesised(rest);
    let (directives, mut rest) = rest.split_once('{').ok_or(format!("{name} has no body"))?;
    let body = parse_block(&mut rest).ok_or(format!("{name} is cut short"))?;
    Ok(Function {
        results: split_list(results),
        parameters: split_list(parameters),
        directives,
        body,
    })
}

/// Consumes `rest` up to and including the closing brace.
fn parse_block(rest: &mut &'static str) -> Option<Vec<Statement>> {
    let mut statements = vec![];
    loop {
        let text = rest.trim_start();
        let (word, after_word) = text.split_at(identifier_length(text));
        let statement;
        if let Some(after) = text.strip_prefix('}') {
            *rest = after;
            return Some(statements);
        } else if let Some(after) = text.strip_prefix('{') {
            *rest = after;
            statement = Statement::Block(parse_block(rest)?);
        } else if let Some((_, end)) = SKIPPED.iter().find(|(start, _)| text.starts_with(start)) {
            *rest = text.split_once(end)?.1;
            continue;
        } else if let Some(after) =
            text.strip_prefix(".loc").filter(|_| !text.starts_with(".local"))
        {
            let (words, after) = after.split_once('\n')?;
            (statement, *rest) = (Statement::Location(words), after);
        } else if let Some(after) = after_word.trim_start().strip_prefix(':') {
            (statement, *rest) = match after.trim_start().strip_prefix(".branchtargets") {
                Some(table) => {
                    let (targets, after) = table.split_once(';')?;
                    (Statement::BranchTable(word, targets), after)
                }
                None => (Statement::Label(word), after),
            };
        } else {
            let (line, after) = text.split_once(';')?;
            let kind =
                if line.starts_with('.') { Statement::Directive } else { Statement::Instruction };
            (statement, *rest) = (kind(line.trim_end()), after);
        }
        statements.push(statement);
    }
}

fn identifier_length(text: &str) -> usize {
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"_$%".contains(byte)).count()
}

/// Splits off a leading `(...)`, if there is one.
pub fn parenthesised(text: &str) -> (&str, &str) {
    text.trim_start()
        .strip_prefix('(')
        .and_then(|inner| inner.split_once(')'))
        .unwrap_or(("", text))
}

/// Splits at the commas that are outside braces and parentheses.
pub fn split_list(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let pieces = text.split(|character| {
        match character {
            '{' | '(' => depth += 1,
            '}' | ')' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    });
    pieces.map(str::trim).filter(|piece| !piece.is_empty()).collect()
}

/// Parses an integer, or a float given by its bits such as `0f3F800000`.
pub fn parse_number(text: &str) -> Option<u64> {
    if let Some(magnitude) = text.strip_prefix('-') {
        return parse_number(magnitude).map(u64::wrapping_neg);
    }
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x" | "0X", hex)) => u64::from_str_radix(hex, 16).ok(),
        _ => text.parse().ok(),
    }
}

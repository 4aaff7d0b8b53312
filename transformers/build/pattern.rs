//! Text replacement with gaps, so that a rule need not repeat the code that it replaces.
//!
//! In a pattern, a space stands for any white space or none, `<name>` for a run of letters, digits, dots
//! and underscores, and `<...>` for the shortest text after which the next words match. Each `<name>`
//! and `<...>` has spaces around it. A replacement has them as `$1`, `$2` and so on.

/// In place of a pattern, this adds the replacement to the end of the file. In a replacement, it moves
/// what follows it there.
pub const END: &str = "<end>";

/// `text` with every match replaced, or `None` if there is none. All other lines keep their numbers, so
/// that a backtrace can be read against Candle's source.
pub fn replace(text: &str, pattern: &str, replacement: &str) -> Option<String> {
    if pattern == END {
        return Some(format!("{text}{replacement}\n"));
    }
    let words: Vec<&str> = pattern.split_whitespace().collect();
    let (mut edited, mut copied, mut appendix) = (String::new(), 0, String::new());
    for (start, _) in text.match_indices(words[0]) {
        if start < copied {
            continue;
        }
        let mut gaps = Vec::new();
        let Some(rest) = after(&text[start..], &words, &mut gaps) else { continue };
        let mut new = replacement.replace('\n', " ");
        for (number, gap) in (1..).zip(gaps) {
            new = new.replace(&format!("${number}"), gap);
        }
        let (new, appended) = new.split_once(END).unwrap_or((&new, ""));
        appendix += appended;
        let end = text.len() - rest.len();
        let lost_lines = lines(&text[start..end]).saturating_sub(lines(new));
        edited.extend([&text[copied..start], new, &"\n".repeat(lost_lines)]);
        copied = end;
    }
    (copied > 0).then(|| edited + &text[copied..] + &appendix)
}

fn lines(text: &str) -> usize {
    text.matches('\n').count()
}

/// What follows `words` at the start of `text`, if they match there.
fn after<'a>(text: &'a str, words: &[&str], gaps: &mut Vec<&'a str>) -> Option<&'a str> {
    let (trimmed, known) = (text.trim_start(), gaps.len());
    match words {
        [] => Some(text),
        ["<name>", later @ ..] => {
            let len = trimmed.find(|c: char| !c.is_alphanumeric() && c != '.' && c != '_')?;
            gaps.push(&trimmed[..len]);
            after(&trimmed[len..], later, gaps).filter(|_| len > 0)
        }
        ["<...>", later @ ..] => text.match_indices(later[0]).find_map(|(len, _)| {
            gaps.truncate(known);
            gaps.push(&text[..len]);
            after(&text[len..], later, gaps)
        }),
        [word, later @ ..] => after(trimmed.strip_prefix(word)?, later, gaps),
    }
}

#[test]
fn a_pattern_skips_white_space_fills_its_gaps_and_keeps_later_lines_in_place() {
    let text = "f(a.b)\n    .g(1, (2));\nf(c + d).g(3);\nlast";
    let edited = replace(text, "f( <name> ) .g( <...> );", "h($2, $1);");
    assert_eq!(edited.as_deref(), Some("h(1, (2), a.b);\n\nf(c + d).g(3);\nlast"));
    assert_eq!(replace(text, "f( <name> ) .h(", ""), None);
    assert_eq!(replace("a\n", END, "b").as_deref(), Some("a\nb\n"));
    assert_eq!(replace("f(a);\n", "f( <name> )", "g()<end>$1").as_deref(), Some("g();\na"));
}

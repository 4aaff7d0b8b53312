//! The models against transformers and timm, and against the stock crate. With the feature `cuda`, a few
//! of them run on that device.

mod config_keys;
mod encoders;
mod fixture;
mod loading;
mod modes;
mod others;
mod ours;
#[path = "../../build/pattern.rs"]
mod pattern;
mod published;
mod reference;
mod round_trip;
mod stock;
mod unreferenced;

#[test]
fn a_pattern_skips_white_space_fills_its_gaps_and_keeps_later_lines_in_place() {
    let text = "f(a.b)\n    .g(1, (2));\nf(c + d).g(3);\nlast";
    let edited = pattern::replace(text, "f( <name> ) .g( <...> );", "h($2, $1);");
    assert_eq!(edited.as_deref(), Some("h(1, (2), a.b);\n\nf(c + d).g(3);\nlast"));
    assert_eq!(pattern::replace(text, "f( <name> ) .h(", ""), None);
    assert_eq!(pattern::replace("a\n", pattern::END, "b").as_deref(), Some("a\nb\n"));
    assert_eq!(
        pattern::replace("f(a);\n", "f( <name> )", "g()<end>$1").as_deref(),
        Some("g();\na")
    );
}

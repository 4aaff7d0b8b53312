//! Ready-made tasks for the [`Trainer`](crate::trainer::Trainer).

mod classification;
mod confusion;
mod embeddings;
mod gradient_cache;
mod language_modelling;
mod preferences;
mod retrieval;

pub use classification::Classification;
pub use embeddings::Embeddings;
pub use language_modelling::LanguageModelling;
pub use preferences::Preferences;

use crate::data::Row;
use crate::text_encoder::Texts;

/// Cuts rows, in their order, into the fewest even passes of at most `max_tokens`, or of one row.
fn packed_passes(rows: Vec<Row>, max_tokens: usize) -> Vec<Vec<Row>> {
    let total: usize = rows.iter().map(|row| row.token_count()).sum();
    let even_share = total.div_ceil(total.div_ceil(max_tokens.max(1)).max(1));
    let (mut passes, mut tokens) = (Vec::<Vec<Row>>::new(), 0);
    for row in rows {
        let has_room = tokens < even_share && tokens + row.token_count() <= max_tokens;
        match passes.last_mut().filter(|_| has_room) {
            Some(pass) => pass.push(row),
            None => {
                passes.push(vec![row]);
                tokens = 0;
            }
        }
        tokens += row.token_count();
    }
    passes
}

/// All the texts of these rows, one row after another.
fn texts_of(rows: &[Row]) -> Texts {
    rows.iter().flat_map(|row| row.texts()).map(|text| text.tokens()).collect()
}

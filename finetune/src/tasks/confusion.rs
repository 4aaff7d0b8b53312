//! How often each class was taken for each other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use console::{Alignment, measure_text_width, pad_str, truncate_str};

/// More columns would not fit on a screen, so the most frequent mistakes take their place.
const MOST_COLUMNS: usize = 12;
const MOST_MISTAKES: usize = 15;
const NAME_WIDTH: usize = 24;

/// The count of each pair of a true and a predicted class.
pub(super) struct Confusion(BTreeMap<[usize; 2], usize>);

impl Confusion {
    pub fn of(pairs: impl Iterator<Item = [usize; 2]>) -> Self {
        let mut counts = BTreeMap::new();
        pairs.for_each(|pair| *counts.entry(pair).or_default() += 1);
        Self(counts)
    }

    pub fn accuracy(&self) -> f64 {
        let right: usize = self.classes().into_iter().map(|class| self.count(class, class)).sum();
        right as f64 / self.0.values().sum::<usize>() as f64
    }

    /// As in scikit-learn, the mean is over the classes that are true or predicted at least once.
    pub fn macro_f1(&self) -> f64 {
        let f1 = self.f1_of_classes();
        f1.values().sum::<f64>() / f1.len() as f64
    }

    /// Control characters in the labels are spelt out.
    pub fn as_text(&self, labels: &[String]) -> String {
        let name = |class: usize| {
            let escaped = labels[class].escape_debug().to_string().replace("\\'", "'");
            truncate_str(&escaped, NAME_WIDTH, "…").into_owned()
        };
        let classes = self.classes();
        if classes.len() > MOST_COLUMNS {
            let mut mistakes = Vec::from_iter(self.0.iter().filter(|([a, b], _)| a != b));
            mistakes.sort_by_key(|(_, count)| Reverse(**count));
            let row = |(&[actual, predicted], count): (&[usize; 2], &usize)| {
                vec![name(actual), name(predicted), count.to_string()]
            };
            let header = ["true", "predicted", "count"].map(str::to_owned).to_vec();
            let rows =
                [header].into_iter().chain(mistakes.into_iter().take(MOST_MISTAKES).map(row));
            return format!(
                "the most frequent confusions:\n{}",
                aligned(&rows.collect::<Vec<_>>(), 2)
            );
        }
        // Long names would make the table too wide, so the columns then go by the rows' numbers.
        let is_numbered =
            classes.iter().map(|&class| measure_text_width(&name(class)) + 2).sum::<usize>() > 50;
        let mut rows = vec![vec![String::new()]];
        for (number, (&actual, f1)) in (1..).zip(&self.f1_of_classes()) {
            let (column, title) = match is_numbered {
                true => (format!("({number})"), format!("({number}) {}", name(actual))),
                false => (name(actual), name(actual)),
            };
            rows[0].push(column);
            let counts = classes.iter().map(|&predicted| self.count(actual, predicted).to_string());
            rows.push([title].into_iter().chain(counts).chain([format!("{f1:.3}")]).collect());
        }
        rows[0].push("F1".to_owned());
        format!(
            "confusion matrix (rows are true classes, columns are predictions):\n{}",
            aligned(&rows, 1)
        )
    }

    fn count(&self, actual: usize, predicted: usize) -> usize {
        self.0.get(&[actual, predicted]).copied().unwrap_or(0)
    }

    fn classes(&self) -> BTreeSet<usize> {
        self.0.keys().flatten().copied().collect()
    }

    /// 2 × right / (true + predicted)
    fn f1_of_classes(&self) -> BTreeMap<usize, f64> {
        let mut totals = BTreeMap::<usize, usize>::new();
        for (pair, count) in &self.0 {
            pair.iter().for_each(|&class| *totals.entry(class).or_default() += count);
        }
        let f1 = |(class, total)| (class, 2.0 * self.count(class, class) as f64 / total as f64);
        totals.into_iter().map(f1).collect()
    }
}

/// The first columns have names, and the rest numbers.
fn aligned(rows: &[Vec<String>], name_columns: usize) -> String {
    let width = |column: usize| rows.iter().map(|row| measure_text_width(&row[column])).max();
    let cell = |(column, text): (usize, &String)| {
        let side = if column < name_columns { Alignment::Left } else { Alignment::Right };
        format!("  {}", pad_str(text, width(column).unwrap_or(0), side, None))
    };
    let lines = rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>());
    lines.collect::<Vec<_>>().join("\n")
}

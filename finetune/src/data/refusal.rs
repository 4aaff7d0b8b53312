//! The error for a record that may be skipped.

use std::fmt;

/// Why a record cannot be learnt as it is meant. Unlike other errors, it need not end the reading.
#[derive(Debug)]
pub(super) struct Refusal(pub String);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(super) fn refused(error: anyhow::Error) -> anyhow::Error {
    Refusal(format!("{error:#}")).into()
}

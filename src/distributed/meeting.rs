//! Keeps the ranks in step.
//!
//! Every exchange starts with a meeting of a fixed size, at which each rank says where it is and whether it has
//! failed. A rank that leaves the job goes to one last meeting. So whatever two ranks do next, their calls of the
//! transport match, and none waits for ever.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{Error, Result, bail};

use super::Transport;

/// The most bytes of a rank's account of itself.
const NOTE_LEN: usize = 512;
const END: &str = "the end of its job";

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(super) struct Link {
    /// `None` after this rank has failed within an exchange, where the others may still be.
    transport: Option<Box<dyn Transport>>,
    /// Why the ranks are no longer in step. All of them know.
    parted: Option<String>,
}

impl Link {
    #[cfg(any(test, feature = "mpi"))]
    pub fn new(transport: impl Transport + 'static) -> Self {
        Self { transport: Some(Box::new(transport)), parted: None }
    }

    pub fn meet(&mut self, place: &str, terms: u64, failure: Option<&Error>) -> Result<()> {
        let own = [hash(place), terms, failure.is_some().into()].map(u64::to_le_bytes);
        let all = self.carry(|transport| Ok(transport.gather(own.as_flattened())))?;
        let all: &[[[u8; 8]; 3]] = all.as_chunks().0.as_chunks().0;
        let differs = |field: usize| all.iter().position(|other| other[field] != all[0][field]);
        let failed = all.iter().position(|[.., has_failed]| *has_failed != [0; 8]);
        if differs(0).or(differs(1)).or(failed).is_none() {
            return Ok(());
        }
        let note =
            failure.map_or(place.to_owned(), |error| format!("{place}, after the error: {error}"));
        let mut note = note.into_bytes();
        note.resize(NOTE_LEN, b' ');
        let notes = self.carry(|transport| Ok(transport.gather(&note)))?;
        let note_of = |rank: usize| {
            String::from_utf8_lossy(notes[rank * NOTE_LEN..][..NOTE_LEN].trim_ascii_end())
        };
        match (differs(0), failed, differs(1)) {
            (Some(rank), ..) => {
                let (first, other) = (note_of(0), note_of(rank));
                let problem = format!(
                    "Group: rank {rank} is at {other}, and rank 0 at {first}; expected the same calls on every rank"
                );
                bail!("{}", self.parted.insert(problem))
            }
            (_, Some(rank), _) => bail!("Group: rank {rank} has stopped at {}", note_of(rank)),
            (.., rank) => bail!(
                "Group: ranks 0 and {} differ in {place}, expected the same on every rank",
                rank.unwrap_or(0)
            ),
        }
    }

    /// Makes every later call an error, after one that may have left a change half made.
    pub fn part(&mut self, error: &Error) {
        self.parted
            .get_or_insert(format!("{error}; the ranks may now differ, expected the job to end"));
    }

    pub fn carry<T>(&mut self, work: impl FnOnce(&mut dyn Transport) -> Result<T>) -> Result<T> {
        if let Some(problem) = &self.parted {
            bail!("{problem}")
        }
        let Some(transport) = self.transport.take() else {
            bail!("Group: an earlier exchange has failed, expected the process to end")
        };
        // After an error or a panic it is never shut down, which would wait for the others. The launcher ends
        // them when this process ends.
        let mut transport = std::mem::ManuallyDrop::new(transport);
        let result = work(&mut **transport)?;
        self.transport = Some(std::mem::ManuallyDrop::into_inner(transport));
        Ok(result)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A rank that is elsewhere gets the error.
        let _ = self.meet(END, 0, None);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use candle_core::Tensor;

    use super::*;
    use crate::distributed::{Group, World};

    /// A second rank that does just what this one does.
    struct Twin;

    impl Transport for Twin {
        fn gather(&mut self, own: &[u8]) -> Vec<u8> {
            own.repeat(2)
        }

        fn sum(&mut self, _: &[&Tensor]) -> Result<()> {
            unreachable!("a meeting only gathers")
        }

        fn broadcast(&mut self, _: &[(&Tensor, usize)]) -> Result<()> {
            unreachable!("a meeting only gathers")
        }
    }

    #[test]
    fn only_a_failure_within_a_change_is_final() -> Result<()> {
        let group = Group(Some(Arc::new(World::new(Twin, [0, 2], [0, 2]))));
        let failure = || Err::<(), _>(Error::msg("planted"));
        assert!(group.agree(failure()).is_err());
        group.agree_or_part("an update", Ok(()))?;
        assert!(group.agree_or_part("an update", failure()).is_err());
        let message = group.agree(Ok(())).unwrap_err().to_string();
        assert!(message.contains("planted") && message.contains("may now differ"), "{message}");
        Ok(())
    }
}

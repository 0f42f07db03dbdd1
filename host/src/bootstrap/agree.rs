//! A step of a set-up succeeds on every rank or on none, so that no rank waits for one that has
//! left.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Bootstrap;
use crate::{Error, Result};

/// The most of an error's text that a peer is told.
const MAX_CAUSE_CHARS: usize = 200;

/// Why a step failed.
pub(crate) struct StepError {
    pub error: Error,
    /// Whether another link may avoid it. After [`agree`], this is the same on every rank.
    pub is_of_link: bool,
}

/// What a participant tells the others of a step.
#[derive(Serialize, Deserialize)]
enum Report<T> {
    Done(T),
    Failed { cause: String, is_of_link: bool },
}

/// Gives every participant's result of a step, unless one failed.
pub(crate) fn agree<T: Serialize + DeserializeOwned>(
    bootstrap: &dyn Bootstrap,
    outcome: Result<T, StepError>,
    timeout: Duration,
) -> Result<Vec<T>, StepError> {
    Ok(agree_with_fd(bootstrap, outcome, None, timeout)?.0)
}

/// [`agree`], with the descriptors of those that give one.
pub(crate) fn agree_with_fd<T: Serialize + DeserializeOwned>(
    bootstrap: &dyn Bootstrap,
    outcome: Result<T, StepError>,
    fd: Option<BorrowedFd<'_>>,
    timeout: Duration,
) -> Result<(Vec<T>, Vec<OwnedFd>), StepError> {
    let own = match &outcome {
        Ok(result) => Report::Done(result),
        Err(StepError { error, is_of_link }) => {
            Report::Failed { cause: printable(&error.to_string()), is_of_link: *is_of_link }
        }
    };
    let own = postcard::to_stdvec(&own).expect("a report is plain data");
    let parts = match bootstrap.all_gather(&own, fd, timeout) {
        Ok(parts) => parts,
        Err(lost) => return Err(outcome.err().map_or(lost, |own| own.error).into()),
    };
    let (mut results, mut fds) = (Vec::new(), Vec::new());
    let mut failures = Vec::from_iter(outcome.err());
    for (peer, part) in (bootstrap.first_rank()..).zip(parts) {
        fds.extend(part.fd);
        match read(peer, &part.bytes) {
            Ok(result) => results.push(result),
            Err(failure) => failures.push(failure),
        }
    }
    // A rank that fails for another reason breaks its peers' trial of the link, so its cause comes
    // first.
    failures.into_iter().min_by_key(|failure| failure.is_of_link).map_or(Ok((results, fds)), Err)
}

fn read<T: DeserializeOwned>(peer: usize, report: &[u8]) -> Result<T, StepError> {
    match postcard::from_bytes(report) {
        Ok(Report::Done(result)) => Ok(result),
        Ok(Report::Failed { cause, is_of_link }) => Err(StepError {
            error: Error::PeerFailed { peer, cause: printable(&cause) },
            is_of_link,
        }),
        Err(_) => Err(damaged(peer).into()),
    }
}

pub(super) fn damaged(peer: usize) -> Error {
    let cause = format!("what it gave for rank {peer} is damaged, or is from another release");
    Error::AllGather { cause }
}

fn printable(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).take(MAX_CAUSE_CHARS).collect()
}

impl From<Error> for StepError {
    fn from(error: Error) -> Self {
        Self { error, is_of_link: false }
    }
}

impl From<StepError> for Error {
    fn from(step: StepError) -> Self {
        step.error
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(4096))]

        #[test]
        fn any_bytes_are_read_or_give_an_error_of_plain_text(
            bytes in vec(prop_oneof![Just(1), Just(0), any::<u8>()], 0..400),
        ) {
            if let Err(failure) = read::<Vec<u8>>(0, &bytes) {
                prop_assert!(!failure.error.to_string().contains(char::is_control));
            }
        }
    }
}

//! Bad input, and ranks that are late, absent, aborted or make other calls.

mod abort;
mod after_a_drop;
pub(crate) mod bad_input;
mod collectives;
mod messages;
mod mismatch;
mod random_faults;
mod reports;
pub(crate) mod timeouts;

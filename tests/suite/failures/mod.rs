//! Bad input, and ranks that are late, absent, aborted or make other calls.

mod abort;
pub(crate) mod bad_input;
mod checking;
mod collectives;
mod reports;
pub(crate) mod timeouts;

//! The emulator itself.

mod checks;
mod ordering;

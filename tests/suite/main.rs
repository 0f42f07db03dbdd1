//! The suite. Tests whose names hold `gpu` need one, and are built only with the feature `cuda`.

mod bootstrap;
mod collectives;
mod emulator;
mod examples;
mod failures;
mod interop;
mod local;
mod protocols;
mod train;

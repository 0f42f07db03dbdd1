//! The variables that stand in for settings, in programs that were written for NCCL.

use std::env;

use crate::{Error, Result};

/// Whether a new id is one for several machines.
pub const MULTI_NODE: &str = "RANKFOLD_MULTI_NODE";

/// The value of a variable, without the blanks around it. One that is empty counts as unset.
pub fn parse<T>(
    name: &'static str,
    expected: &str,
    read: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    let value = env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => {
            read(text).map(Some).ok_or_else(|| Error::invalid(name, format!("{text:?}"), expected))
        }
    }
}

/// One that is on or off.
pub fn switch(name: &'static str) -> Result<Option<bool>> {
    parse(name, "0 or 1", |text| match &*text.to_lowercase() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    })
}

//! Events for `tracing`, and `RANKFOLD_LOG`, which prints them where no subscriber is installed.
//!
//! Failures are errors, fallbacks are warnings, and the steps of a set-up are `info`. A call's plan
//! is `debug`, so that it does not flood an application's log.

use std::sync::LazyLock;
use std::{env, io};

use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

/// It serves only our own events. As the global default it would make the application's later
/// attempt to install a subscriber fail.
static STDERR: LazyLock<Option<Dispatch>> = LazyLock::new(|| {
    let setting = env::var("RANKFOLD_LOG").ok().filter(|setting| !setting.is_empty())?;
    let level = match setting.trim().parse() {
        Ok(LevelFilter::INFO) => LevelFilter::DEBUG,
        Ok(level) => level,
        Err(_) => {
            eprintln!(
                "rankfold: RANKFOLD_LOG is {setting:?}, but must be off, error, warn or info"
            );
            return None;
        }
    };
    Some(tracing_subscriber::fmt().with_max_level(level).with_writer(io::stderr).into())
});

/// `log!(info, ..)` is `tracing::info!(..)`, with the target `rankfold`.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        $crate::log::emit(|| tracing::$level!(target: "rankfold", $($event)+))
    };
}

pub(crate) use log;

/// A warning that also goes to standard error if nobody has said where events go. It is for what
/// would otherwise cost the user much speed in silence.
pub(crate) fn warn_user(rank: usize, warning: &str) {
    log!(warn, rank, "{warning}");
    if env::var_os("RANKFOLD_LOG").is_none()
        && dispatcher::get_default(Dispatch::is::<NoSubscriber>)
    {
        eprintln!("rankfold: rank {rank} is {warning}");
    }
}

#[inline]
pub(crate) fn emit(event: impl FnOnce()) {
    match &*STDERR {
        Some(stderr) if dispatcher::get_default(Dispatch::is::<NoSubscriber>) => {
            dispatcher::with_default(stderr, event);
        }
        _ => event(),
    }
}

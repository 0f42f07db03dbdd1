//! A progress bar on standard error, which shows only on a terminal.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// It disappears when it is dropped.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: u64) -> Self {
        let style = ProgressStyle::with_template("{elapsed_precise} [{bar:40}] {pos}/{len} {msg}");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear);
        let bar = BARS.add(bar);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        Self(bar)
    }

    pub fn advance(&self, steps: u64) {
        self.0.inc(steps);
    }

    pub fn reach(&self, step: u64) {
        self.0.set_position(step.min(self.0.length().unwrap_or(step)));
    }

    pub fn describe(&self, work: String) {
        self.0.set_message(work);
    }

    /// Counts the step before, if there was one, and describes the next.
    #[cfg(feature = "cuda")]
    pub fn begin_step(&self, work: String) {
        self.advance((!self.0.message().is_empty()).into());
        self.describe(work);
    }
}

/// Takes the bar off the screen while `print` runs.
pub(crate) fn hidden<R>(print: impl FnOnce() -> R) -> R {
    BARS.suspend(print)
}

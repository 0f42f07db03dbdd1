//! Timing an operation on one GPU, and measuring its scratch memory.

use anyhow::Result;

use super::report::{Report, SingleRow};
use super::stopwatch::Stopwatch;
use rankfold::Queue;
use rankfold::internal::timing::used_bytes;

pub(super) struct Bench<'a> {
    pub queue: Queue,
    stopwatch: Stopwatch,
    report: &'a mut Report,
}

/// An op at one size.
pub(super) struct Case<'a> {
    pub op: &'a str,
    pub len: usize,
    /// The fewest that one call must read and write.
    pub bytes: usize,
    pub calls: usize,
}

impl<'a> Bench<'a> {
    pub fn new(queue: &Queue, report: &'a mut Report) -> Result<Self> {
        let queue = queue.clone();
        Ok(Self { stopwatch: Stopwatch::new(std::slice::from_ref(&queue))?, queue, report })
    }

    /// Makes call 0 and counts what it got `wrong`. Then times a graph of all calls.
    pub fn measure<S>(
        &mut self,
        Case { op, len, bytes, calls }: Case<'_>,
        state: &mut S,
        mut call: impl FnMut(&mut S, usize) -> rankfold::Result<()>,
        wrong: impl FnOnce(&S) -> Result<usize>,
    ) -> Result<()> {
        call(state, 0)?;
        let wrong = wrong(state)?;
        let graph = self.queue.capture(|| (0..calls).try_for_each(|number| call(state, number)))?;
        let samples = self.stopwatch.sample(&[graph], calls)?;
        self.report.single_row(SingleRow { op: op.into(), len, bytes, samples, wrong })
    }

    /// Reports the device memory that `make` allocates, as a share of `len` values of `f32`.
    pub fn with_scratch<T>(
        &mut self,
        name: &str,
        len: usize,
        make: impl FnOnce(&Queue) -> rankfold::Result<T>,
    ) -> Result<T> {
        let before = used_bytes(&self.queue)?;
        let made = make(&self.queue)?;
        let percent = 100.0 * (used_bytes(&self.queue)? - before) as f64 / (4 * len) as f64;
        self.report.host_figure(&format!("scratch_{name}"), percent, "%")?;
        Ok(made)
    }
}

/// Standard normal values.
pub(super) fn normal(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut pair = || {
        let radius = (-2.0 * (1.0 - rng.f32()).ln()).sqrt();
        <[f32; 2]>::from((std::f32::consts::TAU * rng.f32()).sin_cos()).map(|part| radius * part)
    };
    std::iter::repeat_with(&mut pair).flatten().take(len).collect()
}

/// The places where `actual` is not what `is_right` expects for that place's input.
pub(super) fn count_wrong<A, I>(
    actual: impl IntoIterator<Item = A>,
    inputs: impl IntoIterator<Item = I>,
    is_right: impl Fn(A, I) -> bool,
) -> usize {
    actual
        .into_iter()
        .zip(inputs)
        .map(|(actual, input)| usize::from(!is_right(actual, input)))
        .sum()
}
